"""pyops' tokenizer modes, behind vLLM's own registry, renderer and detokenizer."""

import pytest
from vllm.engine.arg_utils import EngineArgs
from vllm.renderers import ChatParams, renderer_from_config
from vllm.tokenizers.detokenizer_utils import detokenize_incrementally

import pyops
from tests.gpt_oss.checkpoints import write_checkpoint
from tests.tokenizers import checkpoints

from .support import SMALL

CHAT = [{"role": "user", "content": "Grüße, 世界"}]


@pytest.mark.parametrize(
    "mode, write",
    [
        ("auto", checkpoints.byte_level),
        ("hf", checkpoints.byte_fallback),
        ("harmony", checkpoints.harmony),
        ("deepseek_v32", checkpoints.deepseek),
        ("deepseek_v4", checkpoints.deepseek),
        ("mistral", lambda folder: checkpoints.mistral(folder, "tekken")),
    ],
)
def test_a_chat_is_rendered_and_streamed(tmp_path, mode, write):
    model, folder = write_checkpoint(tmp_path / "model"), tmp_path / "tokenizer"
    folder.mkdir()
    write(folder)
    name = "pyops" if mode == "auto" else f"pyops_{mode}"
    arguments = EngineArgs(model=str(model), tokenizer=str(folder), tokenizer_mode=name, **SMALL)
    renderer, ours = (
        renderer_from_config(arguments.create_engine_config()),
        pyops.get_tokenizer(folder, tokenizer_mode=mode),
    )
    assert isinstance(renderer.tokenizer, type(ours))

    # As the OpenAI server passes them.
    options = {"add_generation_prompt": True, "continue_final_message": False, "tokenize": False}
    _, [prompt] = renderer.render_chat([CHAT], ChatParams(chat_template_kwargs=options))
    assert prompt["prompt_token_ids"] == ours.apply_chat_template(CHAT, add_generation_prompt=True)

    ids, tokens, text, offsets = ours.encode(CHAT[0]["content"], add_special_tokens=False), [], "", (0, 0)
    for end in range(1, len(ids) + 1):
        new, piece, *offsets = detokenize_incrementally(renderer.tokenizer, ids[:end], tokens, *offsets)
        tokens, text = tokens + new, text + piece
    assert text == CHAT[0]["content"]
