"What is generated matches its source, and the wheel works alone"
import os, shutil, subprocess, sys
from pathlib import Path

from notebooks import ROOT, readme
from packaging.requirements import Requirement


def modules(folder): return {p.relative_to(folder): p.read_text('utf-8') for p in (folder/'fastamp').rglob('*.py')}


def test_the_modules_match_their_notebooks(tmp_path):
    shutil.copytree(ROOT/'nbs', tmp_path/'nbs')
    shutil.copy(ROOT/'pyproject.toml', tmp_path)
    (tmp_path/'fastamp').mkdir()
    shutil.copy(ROOT/'fastamp/__init__.py', tmp_path/'fastamp')
    subprocess.run([Path(sys.executable).with_name('nbdev-export')], check=True)
    assert modules(tmp_path) == modules(ROOT) and len(modules(ROOT)) > 30, 'run `make export`'


def test_the_readme_matches_its_notebook(): assert (ROOT/'README.md').read_text('utf-8') == readme(), 'run `make export`'


def test_a_wheel_works_outside_the_checkout(tmp_path):
    shutil.copytree(ROOT/'fastamp', tmp_path/'src/fastamp')
    for name in 'setup.py settings.ini pyproject.toml MANIFEST.in README.md LICENSE'.split(): shutil.copy(ROOT/name, tmp_path/'src')
    subprocess.run([sys.executable, '-m', 'pip', 'install', '-q', '--no-deps', '--target', 'site', './src'], check=True)
    script = "import fastamp.demo, importlib.metadata as m; assert 'site' in fastamp.utils.modes.__file__; print(*(r for r in m.requires('fastamp') if ';' not in r))"
    out = subprocess.run([sys.executable, '-c', script], env=os.environ | dict(PYTHONPATH='site'), check=True, capture_output=True, text=True).stdout
    needs = {r.name: r.specifier for r in map(Requirement, out.split())}
    assert list(needs) == ['torch', 'fastai', 'fastcore', 'psutil']
    assert [v for v in ('2.11.0', '2.15.0', '2.16.0', '2.17.0') if v not in needs['torch']] == ['2.16.0', '2.17.0']
    subprocess.run([sys.executable, '-m', 'fastamp.demo', '--epochs', '1'], env=os.environ | dict(PYTHONPATH='site'), check=True)
