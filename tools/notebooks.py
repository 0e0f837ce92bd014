"""Chores on the notebooks.

    python tools/notebooks.py readme        write README.md from nbs/index.ipynb
    python tools/notebooks.py save NB...    run notebooks and save their outputs
"""
import json, os, re, subprocess, sys, tempfile, warnings
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def readme():
    "The README's text. nbdev's own command needs quarto, which the tests do without."
    parts = []
    for cell in json.loads((ROOT/'nbs/index.ipynb').read_text('utf-8'))['cells']:
        source = ''.join(cell['source'])
        if cell['cell_type'] == 'markdown': parts.append(re.sub(r'\]\((?!https?:|#)', '](nbs/', source).replace('](nbs/../', ']('))
        elif not source.startswith('#| hide'): parts.append('```python\n' + re.sub(r'(?m)^#\|.*\n', '', source) + '\n```')
    return '<!-- Made from nbs/index.ipynb by `make export`. -->\n\n' + '\n\n'.join(parts) + '\n'


def tidy(output):
    "An output as it finally looks, without the frames of progress bars or torch's logs"
    if output['output_type'] == 'stream':
        lines = [line.rpartition('\r')[2].rstrip() for line in re.sub(r'\x1b\[2K', '', ''.join(output['text'])).split('\n')]
        output['text'] = [line + '\n' for line in lines if line and '█' not in line and not re.match(r'W\d{4} ', line)]
    if 'execution_count' in output: output['execution_count'] = None
    return output


def execute(path):
    "Run the notebook at `path`, and return it with its outputs"
    from execnb.shell import CaptureShell, format_exc
    with warnings.catch_warnings():
        warnings.simplefilter('ignore', FutureWarning)  # fastai's import, under a newer torch
        import fastai.basics  # noqa: F401
    nb, shell = json.loads(Path(path).read_text('utf-8')), CaptureShell(mpl_format='png')
    shell.run("import warnings; warnings.formatwarning = lambda message, category, *_: f'{category.__name__}: {message}\\n'; del warnings")
    for cell in nb['cells']:
        source = ''.join(cell['source'])
        if cell['cell_type'] != 'code' or '#| eval: false' in source: continue
        outputs = shell.run(source)
        if shell.exc: raise AssertionError(f"In this cell of {path}:\n{source}\n{''.join(format_exc(shell.exc))}")
        cell['outputs'] = [] if source.startswith('#| hide') else [o for o in map(tidy, map(dict, outputs)) if o.get('text', True)]
    return nb


def save(path):
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        try: path.write_text(json.dumps(execute(path), indent=1, sort_keys=True, ensure_ascii=False) + '\n', 'utf-8')
        finally: os.chdir(ROOT)


if __name__ == '__main__':
    match sys.argv[1:]:
        case ['readme']: (ROOT/'README.md').write_text(readme(), 'utf-8')
        case ['save', path]: save(Path(path).resolve())
        case ['save', *paths] if paths:
            for path in paths: subprocess.run([sys.executable, __file__, 'save', path], check=True)
        case _: sys.exit(__doc__)
