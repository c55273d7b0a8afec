import json

import pytest

from tests.engines import greedy, prompts_of, run, run_python, tokens_of


@pytest.mark.slow
def test_killing_an_actor_loses_and_repeats_no_row(tiny, llm, tmp_path):
    pytest.importorskip("ray")
    code = """
        import json, os, pathlib, signal, sys
        import ray, stepgraph, stepgraph.ray

        marks, prompts = pathlib.Path(sys.argv[2]), json.loads(sys.argv[3])

        class Crash(stepgraph.LogitsProcessor):
            '''Kills the first actor that is well into its second batch.'''
            admitted = 0
            def wanted_by(self, params): return True
            def apply(self, scores, rows): pass
            def admit(self, slot, params):
                self.admitted += 1
                if self.admitted == 6 and not (marks / "killed").exists():
                    (marks / "killed").touch()
                    os.kill(os.getpid(), signal.SIGKILL)

        ray.init("local", num_cpus=4, num_gpus=0, include_dashboard=False, log_to_driver=False,
                 object_store_memory=2**27, _node_ip_address="127.0.0.1")
        rows = [{"id": index, "prompt": ids} for index, ids in enumerate(prompts)]
        results = stepgraph.ray.generate(
            ray.data.from_items(rows, override_num_blocks=6), sys.argv[1],
            stepgraph.SamplingParams(temperature=0, max_tokens=4, ignore_eos=True),
            engines=2, batch_size=4, logits_processors=[Crash], enforce_eager=True,
            skip_tokenizer_init=True, dtype="float32", max_model_len=64, max_num_seqs=4,
        )
        (marks / "rows").write_text(json.dumps(results.take_all()))
    """
    prompts = prompts_of(*range(1, 24))
    ids = [*(prompt["prompt_token_ids"] for prompt in prompts), [9999]]
    run_python(code, tiny, tmp_path, json.dumps(ids), RAY_USAGE_STATS_ENABLED=0)
    rows = sorted(json.loads((tmp_path / "rows").read_text()), key=lambda row: row["id"])
    assert (tmp_path / "killed").exists()
    assert [row["id"] for row in rows] == list(range(24))
    assert [row["generated_token_ids"] for row in rows[:-1]] == tokens_of(
        run(llm, prompts, greedy(4))
    )
    assert (rows[0]["error"], rows[-1]["finish_reason"]) == (None, "error")
    assert "9999" in rows[-1]["error"]
