"Two real gloo processes on loopback, under fastai's `distrib_ctx`"
import os, socket, subprocess, sys
from pathlib import Path

from helpers import *


def test_ranks_agree():
    with socket.socket() as s:
        s.bind(('127.0.0.1', 0))
        port = s.getsockname()[1]
    here = Path(__file__).parent
    env = os.environ | dict(GLOO_SOCKET_IFNAME='lo0' if sys.platform == 'darwin' else 'lo', CUDA_VISIBLE_DEVICES='', OMP_NUM_THREADS='1', WORLD_SIZE='2',
                            LOCAL_WORLD_SIZE='2', MASTER_ADDR='127.0.0.1', MASTER_PORT=str(port), PYTHONPATH=os.pathsep.join(sys.path))
    ranks = [subprocess.Popen([sys.executable, here/'ranks_main.py'], env=env | dict(RANK=str(r), LOCAL_RANK=str(r))) for r in range(2)]
    try: assert [p.wait(timeout=120) for p in ranks] == [0, 0]
    finally:
        for p in ranks: p.kill()
    for rank in range(2):
        actual, reference = torch.load(f'own{rank}.pt')
        assert (actual - reference).norm() < .005*reference.norm()
        trouble, (error, planned), logits = torch.load(f'memory{rank}.pt')
        torch.testing.assert_close(*logits, atol=5e-3, rtol=0)
        for weights in trouble['recovers']: assert_same(weights, trouble['healthy'])
        assert {*trouble['full'], *trouble['validating']} == {'memory'} and trouble['other'] == [['RankFailed', 'KeyError'][rank]]*2
        assert ['Another rank', 'does not fit'][rank] in error and '8-bit optimizer' in planned['plan']
    first, second = (torch.load(f'rank{r}.pt') for r in range(2))
    assert_same(first['static']['weights'], first['unchecked']['weights'])
    torch.testing.assert_close(first['lean']['weights'], first['whole']['weights'], atol=.02, rtol=0)
    torch.testing.assert_close(first['searched']['weights'][2:], first['given']['weights'][2:], atol=2e-3, rtol=0)
    for name, result in first.items():
        assert_same(result.pop('weights'), second[name].pop('weights'))
        assert result == second[name] and result['finite'], name
    def summary(name): return first[name]['skipped'], first[name]['losses'], first[name]['kept']
    assert summary('fp16') == summary('bf16') == (1, 11, []) and summary('loss') == (0, 12, []) and first['fp16']['scale'] == 256
    assert summary('searched') == summary('given') == (0, 12, []) and first['searched']['scale'] < 2**16 and 1 <= first['static_fp16']['skipped'] <= 3
    assert 'in the input' in first['bf16']['warnings'][0]
    assert summary('first') == (0, 12, ['0']) and summary('valid') == (0, 12, ['0', '3']) and first['first']['extra'] == ['0']
    assert summary('later') == (1, 11, ['0']) and summary('named') == (0, 12, ['3']) and 'Tuned' in first['tuned']['extra'][0]
    assert summary('saved')[2] == ['0'] and first['scale']['scale'] == 4 and 'could not run' in first['failing']['warnings'][0]
    assert summary('error') == (0, 12, ['4']) and summary('grown') == (0, 12, ['0'])
    assert summary('lean_again') == (0, 12, []) and 'plus 8 bits' in first['lean_again']['held'] and first['lean_again']['extra'] == ['Parameter']
    assert summary('lean') == (1, 11, []) and 'plus 8 bits' in first['lean']['held'] and '0' in summary('lean_repaired')[2]
