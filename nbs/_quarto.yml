project:
  type: website
  render: [index.ipynb, api/*.ipynb, tutorials/*.ipynb, guide/*.ipynb, guide/*.qmd]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true
    code-overflow: wrap
    grid: {body-width: 1000px, margin-width: 170px}

website:
  title: fastamp
  navbar:
    background: primary
    search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - index.ipynb
      - section: Tutorials
        contents: [tutorials/first.ipynb, tutorials/t5.ipynb, tutorials/fast.ipynb]
      - section: Guide
        contents: [guide/how.ipynb, guide/checks.qmd, guide/switching.qmd, guide/troubleshooting.qmd, guide/distributed.qmd,
                   guide/checkpoints.qmd, guide/benchmarks.qmd, guide/contributing.qmd]
      - section: Reference
        contents: [api/00_modes.ipynb, api/40_precision.ipynb, api/41_layout.ipynb, api/42_check.ipynb, api/44_tune.ipynb,
                   api/45_batchsize.ipynb, api/46_report.ipynb]
      - section: Internals
        contents:
          - section: Mechanisms
            contents:
              - api/01_alerts.ipynb
              - api/01_private.ipynb
              - api/02_hardware.ipynb
              - api/03_widen.ipynb
              - api/04_nested.ipynb
              - api/05_names.ipynb
              - api/06_scope.ipynb
              - api/07_scaling.ipynb
              - api/08_snapshot.ipynb
              - api/09_ranks.ipynb
              - api/10_memory.ipynb
              - api/11_table.ipynb
              - api/12_record.ipynb
              - api/13_probe.ipynb
              - api/14_diagnosis.ipynb
              - api/15_plots.ipynb
              - api/16_race.ipynb
          - section: Bridges
            contents:
              - api/20_lifecycle.ipynb
              - api/21_formats.ipynb
              - api/22_fused.ipynb
              - api/23_ledger.ipynb
              - api/24_checkpoint.ipynb
              - api/25_trial.ipynb
              - api/26_loader.ipynb
              - api/27_policy.ipynb
              - api/28_watch.ipynb
              - api/29_batch.ipynb
              - api/30_guard.ipynb
              - api/31_columns.ipynb
              - api/32_lrfind.ipynb
              - api/33_tuned.ipynb
          - api/43_search.ipynb
          - api/47_demo.ipynb

metadata-files: [nbdev.yml]
