"""Under torchrun, as two nodes on this machine. They meet through a file, so nothing listens beyond loopback."""

import json
import subprocess
import sys

from tests.corpus.operator_files import CASES, GOLDEN, body


def test_two_nodes_run_one_check_that_outlives_a_crash_and_rank_0_reports(operator, job, tmp_path):
    custom = body(
        "custom_op",
        "log(os.environ['GROUP_RANK'], os.environ['LOCAL_RANK'], dist.get_world_size())",
        "if dist.get_rank() == 2 and len(x) == 4: open(os.path.dirname(__file__) + '/read_last.txt').close()",
        "if dist.get_rank() == 2 and len(x) == 4: print('last words'); os.abort()",
        "return gathered(x)",
    )
    file, report = operator(CASES, GOLDEN, custom), tmp_path / "report.json"
    (tmp_path / "read_last.txt").touch()
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'agents'}"]
    words = ["-m", "hyper_parallel.verify", "bench", file.path, "--correctness-only", "--json", report]
    nodes = [
        subprocess.Popen(
            [
                sys.executable,
                "-m",
                "torch.distributed.run",
                "--nnodes=2",
                f"--nproc-per-node={count}",
                *meeting,
                "--local-addr=127.0.0.1",
                *words,
            ],
            env={**job.env, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for count in (2, 1)
    ]
    printed = "".join(node.communicate()[0] for node in nodes)
    assert [node.returncode for node in nodes] == [1, 1] and printed.count("FAILED: 1 finding") == 1
    written = json.loads(report.read_text())
    (finding,), (check,) = written["findings"], written["operators"]
    assert "rank 2 was killed by SIGABRT" in finding["message"] and "last words" in finding["picture"]
    assert [case["status"] for case in check["cases"]] == ["failed", "passed", "passed"]
    assert str(tmp_path / "read_last.txt") in written["sources"]
    places = [file.log(rank)[-1] for rank in range(3)]
    assert (
        sorted(place[1:] for place in places) == [["0", 3], ["0", 3], ["1", 3]]
        and len({place[0] for place in places}) == 2
    )
    job.wait_until(lambda: not job.processes())
