project:
  type: website
  render: [index.ipynb, api/*.ipynb, tutorials/*.ipynb, guide/*.ipynb, guide/*.qmd]

format:
  html:
    theme: cosmo
    css: styles.css
    toc: true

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
        contents: [api/00_modes.ipynb, api/40_precision.ipynb, api/41_layout.ipynb, api/42_check.ipynb, api/43_tune.ipynb,
                   api/44_batchsize.ipynb, api/45_report.ipynb]
      - section: Internals
        contents:
          - section: Mechanisms
            contents:
              - api/01_hardware.ipynb
              - api/02_widen.ipynb
              - api/03_nested.ipynb
              - api/04_names.ipynb
              - api/05_scope.ipynb
              - api/06_scaling.ipynb
              - api/07_snapshot.ipynb
              - api/08_ranks.ipynb
              - api/09_memory.ipynb
              - api/10_table.ipynb
              - api/11_record.ipynb
              - api/12_probe.ipynb
              - api/13_diagnosis.ipynb
              - api/14_plots.ipynb
              - api/15_race.ipynb
              - api/16_alerts.ipynb
          - section: Bridges
            contents:
              - api/20_lifecycle.ipynb
              - api/21_formats.ipynb
              - api/22_fused.ipynb
              - api/23_ledger.ipynb
              - api/24_checkpoint.ipynb
              - api/25_trial.ipynb
              - api/26_watch.ipynb
              - api/27_guard.ipynb
              - api/28_columns.ipynb
              - api/29_lrfind.ipynb
              - api/30_tuned.ipynb
              - api/31_loader.ipynb
          - api/46_demo.ipynb

metadata-files: [nbdev.yml]
