"The package keeps its shape"
import ast, json, re

from notebooks import ROOT

LAYERS = ['utils', 'cast', 'optim', 'lean', 'budget', 'check', 'train', 'precision', 'layout', 'demo', 'tools']
NOTEBOOKS = [p for p in sorted((ROOT/'nbs/api').rglob('*.ipynb')) if '.ipynb_checkpoints' not in p.parts]


def code(path): return [''.join(c['source']) for c in json.loads(path.read_text('utf-8'))['cells'] if c['cell_type'] == 'code']
def exported(path): return ast.parse('\n'.join(c for c in code(path) if c.startswith('#| export')))
def module(path): return re.search(r'default_exp (\S+)', '\n'.join(code(path)))[1]


def test_every_module_has_a_notebook_in_the_same_folder():
    modules = {'.'.join(p.relative_to(ROOT/'fastamp').with_suffix('').parts) for p in (ROOT/'fastamp').rglob('[!_]*.py')}
    assert modules == set(map(module, NOTEBOOKS)) == {re.sub(r'\d\d_', '', '.'.join(p.relative_to(ROOT/'nbs/api').with_suffix('').parts)) for p in NOTEBOOKS}
    assert {m.partition('.')[0] for m in modules} == set(LAYERS)


def test_imports_go_one_way():
    "Down the folders, and within a folder to notebooks with lower numbers"
    order = sorted(map(module, NOTEBOOKS), key=lambda m: LAYERS.index(m.partition('.')[0]))
    for path in NOTEBOOKS:
        for node in (n for n in ast.walk(exported(path)) if isinstance(n, ast.ImportFrom) and n.module.startswith('fastamp')):
            name = node.module.removeprefix('fastamp.')
            assert order.index(name if name in order else f'{name}.{node.names[0].name}') < order.index(module(path)), (path.name, name)


def test_the_lower_folders_know_nothing_of_learner():
    for path in (p for p in NOTEBOOKS if p.parent.name in LAYERS[:6]):
        assert not re.search(r'\bLearner\b|fastai\.(learner|callback|basics)', ast.unparse(exported(path))), path.name


def test_no_class_is_cut_into_a_chain():
    "A private class is never a base"
    for path in NOTEBOOKS:
        bases = [ast.unparse(base) for node in ast.walk(exported(path)) if isinstance(node, ast.ClassDef) for base in node.bases]
        assert not [base for base in bases if base.startswith('_')], path.name


def test_the_notebooks_read_as_a_book():
    for path in NOTEBOOKS: assert any(not c.startswith('#|') for c in code(path)), f'{path.name} has no example'
