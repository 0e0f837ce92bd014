"The manual covers the product"
import ast, json, re

from notebooks import ROOT

GUIDE = ROOT/'nbs/guide'


def text_of(node, function):
    "The literal text in a message, with that of the local names that it uses"
    def names(*nodes): return {n.id for part in nodes for n in ast.walk(part) if isinstance(n, ast.Name)}
    values = []
    for _ in range(2): values = [a.value for a in ast.walk(function) if isinstance(a, ast.Assign) and names(node, *values) & names(*a.targets)]
    return ' … '.join(n.value for part in (node, *values) for n in ast.walk(part) if isinstance(n, ast.Constant) and isinstance(n.value, str))


def messages():
    "The text of each warning and error in the package"
    def functions_in(path):
        return [n for n in ast.walk(ast.parse(path.read_text('utf-8'))) if isinstance(n, ast.FunctionDef) and n.name not in ('warn', 'warn_once')]
    worded = {f'messages.{f.name}': f for f in functions_in(ROOT/'fastamp/train/messages.py')}
    for path in (ROOT/'fastamp').rglob('*.py'):
        found = functions_in(path)
        functions = {f.name: f for f in found} | worded
        for function in found:
            for call in (n for n in ast.walk(function) if isinstance(n, ast.Call) and n.args):
                if re.fullmatch(r'warn|warn_once|\w+Error|\w*OutOfMemory|RankFailed|NeedsWholeLogits', getattr(call.func, 'id', getattr(call.func, 'attr', ''))):
                    yield text_of(functions.get(ast.unparse(call.args[-1]).split('(')[0], call.args[-1]), function)


def quoted():
    "For each quotation in the first column of the troubleshooting tables, its literal parts"
    cells = re.findall(r'(?m)^\| (.*?) \|', (GUIDE/'troubleshooting.qmd').read_text('utf-8'))
    return [[part.strip() for part in quote.split('…') if part.strip()] for cell in cells for quote in re.findall(r'\*(.+?)\*', cell)]


def test_every_warning_and_error_has_its_entry():
    said, entries = list(messages()), quoted()
    assert len(said) > 50
    assert [m for m in said if not any(all(part in m for part in entry) for entry in entries)] == []
    assert [entry for entry in entries if not any(all(part in m for part in entry) for m in said)] == []


def test_every_link_leads_somewhere():
    pages = [p for p in (ROOT/'nbs').rglob('*') if p.suffix in ('.qmd', '.ipynb') and '.ipynb_checkpoints' not in p.parts]
    def prose(p):
        text = p.read_text('utf-8')
        return text if p.suffix == '.qmd' else '\n'.join(''.join(c['source']) for c in json.loads(text)['cells'] if c['cell_type'] == 'markdown')
    def anchors(p): return {re.sub(r'[^\w-]', '', title.lower().replace(' ', '-')) for title in re.findall(r'(?m)^#+ (.*)', prose(p))}
    links = [(p, target, anchor) for p in pages for target, anchor in re.findall(r'(?:\]\(|include )(?!http)([\w./-]*)#?([\w-]*)', prose(p))]
    assert len(links) > 80
    assert [(p.name, target, anchor) for p, target, anchor in links
            if not (page := p.parent/target if target else p).exists() or anchor and anchor not in anchors(page)] == []
