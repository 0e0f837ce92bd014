project:
  type: website
  render: [index.ipynb, api/*.ipynb, api/*/*.ipynb, tutorials/*.ipynb, guide/*.ipynb, guide/*.qmd]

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
        contents: [tutorials/first.ipynb, tutorials/t5.ipynb, tutorials/grey.ipynb, tutorials/fast.ipynb, tutorials/budget.ipynb]
      - section: Guide
        contents: [guide/how.ipynb, guide/switching.qmd, guide/checks.qmd, guide/outside.qmd, guide/memory.ipynb, guide/distributed.qmd,
                   guide/checkpoints.qmd, guide/serving.qmd, guide/troubleshooting.qmd, guide/benchmarks.qmd, guide/contributing.qmd]
      - section: Reference
        contents: [api/utils/03_modes.ipynb, api/precision.ipynb, api/layout.ipynb, api/tools/02_check.ipynb, api/tools/03_portable.ipynb,
                   api/tools/05_fast.ipynb, api/tools/07_batchsize.ipynb, api/tools/08_report.ipynb, api/tools/09_context.ipynb, api/tools/11_export.ipynb,
                   api/tools/12_half.ipynb, api/tools/15_onnx.ipynb]
      - section: Internals
        contents:
          - {section: utils, contents: api/utils/*.ipynb}
          - {section: cast, contents: api/cast/*.ipynb}
          - {section: optim, contents: api/optim/*.ipynb}
          - {section: lean, contents: api/lean/*.ipynb}
          - {section: budget, contents: api/budget/*.ipynb}
          - {section: check, contents: api/check/*.ipynb}
          - {section: train, contents: api/train/*.ipynb}
          - section: tools
            contents: [api/tools/01_tuned.ipynb, api/tools/04_race.ipynb, api/tools/06_growth.ipynb, api/tools/10_shipping.ipynb,
                       api/tools/13_interface.ipynb, api/tools/14_graph.ipynb]
          - api/demo.ipynb

metadata-files: [nbdev.yml]
