"""What the launcher refuses and warns of, with LightLLM's own parser, before any process starts."""

import sys
import warnings

import pytest

from pyops.integrations.lightllm import _launch, _support
from tests.gpt_oss.checkpoints import write_checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:pyops is tested with")

REFUSED = {
    "load_way": "DS",
    "quant_type": "awq",
    "quant_cfg": "mixed.yaml",
    "expert_dtype": "fp8",
    "llm_kv_type": "int8kv",
    "hardware_platform": "musa",
    "llm_prefill_att_backend": "triton",
    "llm_decode_att_backend": "fa3",
    "ep_redundancy_expert_config_path": "experts.json",
    "mtp_mode": "eagle_with_att",
}


@pytest.fixture
def launch(monkeypatch, tmp_path):
    """Returns the arguments that LightLLM would be started with."""

    def run(*flags, model=None):
        started = []
        monkeypatch.setattr(_launch, "launch_server", started.append)
        monkeypatch.setattr(sys, "argv", ["", f"--model_dir={model or write_checkpoint(tmp_path / 'model')}", *flags])
        _launch.main()
        return started[0]

    return run


@pytest.fixture
def refusal(launch, capsys):
    def run(*flags, **options):
        with pytest.raises(SystemExit, match="2"):
            launch(*flags, **options)
        return capsys.readouterr().err

    return run


def test_lightllms_arguments_pass_through(launch):
    args = launch("--tp=2", "--quant_type=none", "--llm_decode_att_backend", "auto", "--enable_prompt_logprobs")
    assert (args.tp, args.enable_prompt_logprobs, args.max_req_total_len) == (2, True, 131_072)


def test_the_dtype_is_bfloat16_unless_given(launch, refusal):
    assert (launch().data_type, launch("--data_type=fp16").data_type) == ("bfloat16", "fp16")
    assert "does not support --data_type fp32" in refusal("--data_type=fp32")


@pytest.mark.parametrize("name", _support._MUST_KEEP_DEFAULTS)
def test_an_option_is_refused_by_name(refusal, name):
    flag = f"--{name}={REFUSED[name]}" if name in REFUSED else f"--{name}"
    assert refusal(flag).endswith(f"does not support --{name}\n")


def test_all_refused_options_are_named(refusal):
    assert "--quant_type; --enable_rl" in refusal("--enable_rl", "--quant_type=awq")


@pytest.mark.parametrize(
    "layout, overrides, cause",
    [
        ("dense", {}, "no quantization_config"),
        ("original", {}, "original/ layout"),
        ("mxfp4", {"model_type": "llama"}, "got 'llama'"),
        ("mxfp4", {"quantization_config": {"quant_method": "fp8"}}, "got 'fp8'"),
    ],
)
def test_another_checkpoint_is_refused(refusal, tmp_path, layout, overrides, cause):
    message = refusal(model=write_checkpoint(tmp_path, layout, **overrides))
    assert f"--model_dir {tmp_path} is not" in message and cause in message


@pytest.mark.parametrize("text, cause", [(None, "No such file"), ("{", "line 1"), ("[]", "not an object")])
def test_a_missing_or_broken_config_is_refused(refusal, tmp_path, text, cause):
    if text:
        (tmp_path / "config.json").write_text(text)
    assert cause in refusal(model=tmp_path)


def test_requests_cannot_pass_the_end_of_ropes_table(launch, refusal):
    assert launch("--max_req_total_len=131072").max_req_total_len == 131_072
    assert "at most the model's max_position_embeddings, 131072" in refusal("--max_req_total_len=131073")


def test_a_mode_without_a_model_is_not_checked(launch, tmp_path):
    assert launch("--run_mode=config_server", model=tmp_path).run_mode == "config_server"


@pytest.mark.parametrize("version, is_tested", [("1.2.0", True), ("1.3.0", False)])
def test_an_untested_version_gets_a_warning(launch, monkeypatch, tmp_path, version, is_tested):
    (package := tmp_path / f"lightllm-{version}.dist-info").mkdir()
    (package / "METADATA").write_text(f"Name: lightllm\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        launch()
    assert any(f"and this is {version}" in str(each.message) for each in caught) != is_tested
