"Run every notebook, each in a process of its own, since they patch `Learner`."
import multiprocessing, os, re, tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pytest

NBS = Path(__file__).parents[1]/'nbs'
PAGES = [pytest.param(p, id=f'{p.parent.name}/{p.stem}', marks=[pytest.mark.pretrained]*bool(re.search('from_pretrained|a1_in1k', p.read_text('utf-8'))))
         for p in sorted(NBS.rglob('*.ipynb')) if '.ipynb_checkpoints' not in p.parts]


def run(path, folder):
    from notebooks import execute
    os.chdir(folder)
    execute(path)


@pytest.mark.parametrize('path', PAGES)
def test_notebook(path):
    context = multiprocessing.get_context('forkserver')
    context.set_forkserver_preload(['fastai.callback.all', 'execnb.shell', 'torch._dynamo'])
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, context) as pool: pool.submit(run, path, folder).result()
