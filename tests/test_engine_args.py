"""`EngineArgs`, its flags, and vLLM's import paths."""

import argparse
import dataclasses
import pickle

import pytest

from stepgraph import AsyncEngineArgs, EngineArgs
from stepgraph.config import EngineConfig
from stepgraph.utils.argparse_utils import FlexibleArgumentParser
from tests.engines import run_python


def config_of(line, parser_class=argparse.ArgumentParser):
    args = AsyncEngineArgs.add_cli_args(parser_class()).parse_args(["--model", "m", *line.split()])
    return AsyncEngineArgs.from_cli_args(args).create_engine_config()


def expected(**arguments):
    return EngineConfig.from_arguments({"model": "m"} | arguments)


def test_it_is_a_mutable_dataclass_that_is_checked_at_the_end():
    args = EngineArgs("m", max_num_seqs=0, swap_space=4)
    with pytest.raises(ValueError, match="max_num_seqs must be"):
        args.create_engine_config()
    args.max_num_seqs = 2
    config = expected(max_num_seqs=2, swap_space=4)
    assert pickle.loads(pickle.dumps(args)).create_engine_config() == config
    assert EngineConfig.from_arguments(dataclasses.asdict(args)) == config
    assert dataclasses.replace(args, seed=1).tensor_parallel_size == 1
    with pytest.raises(TypeError, match="the nearest known one is 'max_num_seqs'"):
        EngineArgs("m", max_num_seq=2)
    with pytest.raises(ValueError, match="model must be"):
        EngineArgs().create_engine_config()


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("", {}),
        ("-tp 2 -q fp8", {"tensor_parallel_size": 2, "quantization": "fp8"}),
        ("--max_model_len 2k --enforce_eager", {"max_model_len": 2000, "enforce_eager": True}),
        ("--max-model-len=2K", {"max_model_len": 2048}),
        ("--max-model-len auto --hf-token", {"hf_token": True}),
        ("--no-enable-prefix-caching", {"enable_prefix_caching": False}),
        ("--no_enable_prefix_caching", {"enable_prefix_caching": False}),
        ('-cc 2 -sc {"method":"mtp"}', {"compilation_config": 2, "spec_method": "mtp"}),
        ("--served-model-name a b -O3", {"served_model_name": "a", "optimization_level": 3}),
    ],
)
def test_flags(line, arguments):
    assert config_of(line) == config_of(line, FlexibleArgumentParser) == expected(**arguments)


def test_a_parser_keeps_its_own_flags_and_gains_only_arguments_of_llm():
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--seed", type=int, default=5)
    parser.add_argument("--port")
    args = EngineArgs.add_cli_args(parser).parse_args(["m", "--served-model-name", "a", "b"])
    assert EngineArgs.from_cli_args(args).served_model_name == ["a", "b"]
    del args.port
    assert EngineConfig.from_arguments(vars(args)) == expected(seed=5, served_model_name="a")
    assert "--max-num-seqs" in parser.format_help()


def test_the_flexible_parser_takes_keys_and_either_spelling(capsys):
    line = (
        "-cc.mode=2 --compilation_config.pass_config.fuse_norms false --limit-mm-per-prompt.image 2"
    )
    assert config_of(line, FlexibleArgumentParser) == expected(
        compilation_config={"mode": 2, "pass_config": {"fuse_norms": False}},
        limit_mm_per_prompt={"image": 2},
    )
    parser = FlexibleArgumentParser()
    parser.add_argument("--top-p")
    assert parser.parse_args(["--top_p=a_b.c"]).top_p == "a_b.c"
    for line in ("-cc.mode", "-cc 2 -cc.mode 3", "-cc.mode 2 -cc.mode.x 1"):
        with pytest.raises(SystemExit):
            config_of(line, FlexibleArgumentParser)
        assert "error: argument" in capsys.readouterr().err


def test_parsing_arguments_imports_no_torch():
    code = """
        import sys
        from stepgraph.engine.arg_utils import EngineArgs
        from stepgraph.utils import FlexibleArgumentParser, random_uuid

        args = EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(["--model", "m"])
        EngineArgs.from_cli_args(args).create_engine_config()
        assert "torch" not in sys.modules and random_uuid() != random_uuid()
    """
    run_python(code)
