"""What has no counterpart on the CPU: loading to a GPU, its memory, its streams and other graphs."""

import gc

import pytest
import torch

from pyops._utils import memory
from pyops.gpt_oss import GptOss, GptOssLayer
from tests.ops.support import HALF_DTYPES, grid

from .checkpoints import LAYOUTS, random_ids, write_checkpoint
from .support import load

pytestmark = pytest.mark.cuda

PROMPT = random_ids(45)


@pytest.fixture
def on_gpu(folders):
    return GptOss.from_pretrained(folders["mxfp4"], device="cuda")


@grid(("where", "dtype"), [("cuda", torch.bfloat16), ("cuda:0", torch.float16), (0, torch.bfloat16)])
@grid("layout", LAYOUTS)
def test_the_weights_are_the_cpus(folders, layout, where, dtype):
    expected = load(folders[layout], dtype).cuda()
    model = GptOss.from_pretrained(folders[layout], device=where, dtype=dtype)
    layer = GptOssLayer.from_pretrained(folders[layout], 1, device=where, dtype=dtype)
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(layer.state_dict(), expected.layers[1].state_dict(), rtol=0, atol=0)
    assert model.generate([PROMPT], 6) == expected.generate([PROMPT], 6)


@grid("dtype", HALF_DTYPES)
def test_long_sequences_with_the_released_heads_and_window(tmp_path, dtype):
    sizes = {"num_attention_heads": 16, "num_key_value_heads": 2, "sliding_window": 128}
    model = load(write_checkpoint(tmp_path, **sizes), dtype, device="cuda")
    prompts = [random_ids(length, seed=length) for length in (5000, 3, 700)]
    for prompt, reply in zip(prompts, model.generate(prompts, 200), strict=True):
        logits = model.logits(prompt + reply[:-1])[len(prompt) - 1 :].float()
        gaps = logits.amax(1) - logits[range(200), reply]
        assert (gaps < 0.15).float().mean() > 0.9, gaps


def test_dense_experts_that_no_graph_can_hold_decode_eagerly(folders):
    model = load(folders["dense"], torch.float16, device="cuda")
    [reply] = model.generate([PROMPT], 20, stop_ids=())
    logits = model.logits(PROMPT + reply[:-1])[len(PROMPT) - 1 :].float()
    assert (logits.amax(1) - logits[range(20), reply]).median() < 0.05


def test_a_model_moved_to_a_gpu_in_fp32_is_refused(folders):
    model = load(folders["mxfp4"]).cuda()
    for call in lambda: model.stream(PROMPT, 2), lambda: model.logits(PROMPT):
        with pytest.raises(ValueError, match=r"on a GPU, got torch\.float32"):
            call()


def test_what_cannot_fit_is_refused_before_it_is_allocated(on_gpu, tmp_path):
    config = write_checkpoint(tmp_path) / "config.json"
    config.write_text(config.read_text().replace('"vocab_size": 101', f'"vocab_size": {2**31}'))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    with pytest.raises(torch.OutOfMemoryError, match=r"the weights of .* available on cuda:0"):
        GptOss.from_pretrained(tmp_path, device="cuda")
    torch.cuda.set_per_process_memory_fraction(0.01)
    try:
        with pytest.raises(torch.OutOfMemoryError, match="more than is available on cuda:0"):
            on_gpu.generate([[1]] * 40, 130_000)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert torch.cuda.max_memory_allocated() <= before


def test_memory_that_torch_has_cached_is_available():
    device, size = torch.device("cuda", 0), 1 << 30
    tensor = torch.empty(size, dtype=torch.uint8, device=device)
    before = memory.available_gpu_memory_bytes(device)
    del tensor
    assert memory.available_gpu_memory_bytes(device) - before == pytest.approx(size, rel=0.1)


def test_the_last_requests_memory_is_freed_without_the_collector(on_gpu):
    on_gpu.generate([PROMPT] * 64, 5)
    on_gpu.release_memory()
    gc.collect()
    before = torch.cuda.memory_allocated()
    on_gpu.generate([PROMPT] * 64, 5)
    assert torch.cuda.memory_allocated() > before
    on_gpu.release_memory()
    assert torch.cuda.memory_allocated() <= before
    assert gc.isenabled()


def test_no_step_makes_the_host_wait_for_the_stream(on_gpu):
    options = {"temperature": 1.0, "seed": 0, "stop_ids": range(0, 101, 11), "chunk_size": 32}
    expected = on_gpu.generate([PROMPT] * 5, 20, **options)
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert on_gpu.generate([PROMPT] * 5, 20, **options) == expected
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_a_request_stays_on_the_stream_of_its_call(on_gpu):
    [expected] = on_gpu.generate([PROMPT], 12)
    torch.cuda.synchronize()
    side, ids = torch.cuda.Stream(), []
    with torch.cuda.stream(side):
        tokens = on_gpu.stream(PROMPT, 12)
    for current in [side, torch.cuda.default_stream()] * 6:
        with torch.cuda.stream(current):
            ids.append(next(tokens))
            assert torch.cuda.current_stream() == current
    assert ids == expected


def test_more_paused_requests_than_there_are_streams_to_capture_on(on_gpu):
    [expected] = on_gpu.generate([PROMPT], 8)
    streams = [on_gpu.stream(PROMPT, 8) for _ in range(36)]
    assert [next(each) for each in streams] == expected[:1] * 36
    while streams:  # Each that ends destroys the graph of the one before it.
        assert list(streams.pop()) == expected[1:]
        torch.cuda.empty_cache()


def test_the_caller_can_capture_graphs_of_its_own(on_gpu):
    expected = on_gpu.generate([PROMPT], 8)
    graph, matrix = torch.cuda.CUDAGraph(), torch.ones(64, 64, device="cuda", dtype=torch.bfloat16)
    eager = matrix @ matrix
    with torch.cuda.graph(graph):
        product = matrix @ matrix
    graph.replay()
    assert torch.equal(product, eager)
    del graph
    torch.cuda.empty_cache()
    assert on_gpu.generate([PROMPT], 8) == expected
