"""`load_weights`, into the modules that people have."""

import copy
import sys
import warnings

import pytest
import torch
from torch import nn

from pyops import load_weights
from pyops.loader import CheckpointError, default_weight_loader
from tests.forked import run_forked
from tests.loader.support import DTYPES, assert_same, every_reader, random_tensor, save

W = torch.arange(1.0, 9.0).view(4, 2)


@pytest.fixture
def store(tmp_path):
    def store(tensors, suffix=".safetensors"):
        return save(tmp_path / f"model{suffix}", {name: each.contiguous().clone() for name, each in tensors.items()})

    return store


@pytest.fixture(params=["cpu", "meta", pytest.param("cuda", marks=pytest.mark.cuda)])
def home(request):
    """Where a module is built."""
    return request.param


def module_of(tensors):
    """Parameters stay parameters, other tensors become buffers, and dots make submodules."""
    root = nn.Module()
    for name, tensor in tensors.items():
        *path, key = name.split(".")
        owner = root
        for word in path:
            if not hasattr(owner, word):
                owner.add_module(word, nn.Module())
            owner = getattr(owner, word)
        setattr(owner, key, tensor if isinstance(tensor, nn.Parameter) else nn.Buffer(tensor))
    return root


def zeros(*shape, device="cpu", **attributes):
    param = nn.Parameter(torch.zeros(shape, device=device))
    param.__dict__.update(attributes)
    return param


def network():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 2, bias=False))


@pytest.fixture
def state():
    trained = network()
    trained(torch.randn(5, 3))
    return trained.state_dict()


@every_reader
def test_parameters_and_buffers_are_filled_and_stay_the_same_objects(suffix, backend, home, state, store):
    module = network().to(home)
    module[0].bias.requires_grad_(False)
    before = module.state_dict(keep_vars=True)
    assert load_weights(module, store(state, f".{suffix}"), backend=backend) == ([], [])
    assert_same(module.state_dict(), state)
    assert all(tensor is before[name] for name, tensor in module.state_dict(keep_vars=True).items())
    assert [(type(each), each.requires_grad) for each in module[0].parameters()] == [
        (nn.Parameter, True),
        (nn.Parameter, False),
    ]


def test_meta_tensors_join_the_rest_of_the_module(state, store, device):
    module = network().to(device)
    module[0].to("meta")
    address = module[2].weight.data_ptr()
    load_weights(module, store(state))
    assert_same(module.state_dict(), state)
    assert {each.device.type for each in module.state_dict().values()} == {device}
    assert module[2].weight.data_ptr() == address


def test_device_moves_only_meta_tensors(store, device):
    module = module_of({"a": zeros(4, 2), "b": zeros(4, 2, device="meta")})
    load_weights(module, store({"a": W, "b": W}), device=device)
    assert_same(module.state_dict(), {"a": W, "b": W})
    assert (module.a.device.type, module.b.device.type) == ("cpu", device)


@pytest.mark.parametrize("suffix", [".safetensors", ".bin"])
def test_loading_works_inside_the_block_that_makes_meta_the_default(suffix, state, store):
    path = store(state, suffix)
    with torch.device("meta"):
        load_weights(module := network(), path)
    assert_same(module.state_dict(), state)


@pytest.mark.parametrize("own_loader", [False, True])
def test_every_dtype_arrives_bit_for_bit(own_loader, home, store):
    tensors = {str(dtype)[6:] + "_": random_tensor((2, 3), dtype) for dtype in DTYPES if dtype != torch.complex128}
    module = module_of({name: torch.empty_like(each, device=home) for name, each in tensors.items()})
    for buffer in module.buffers() if own_loader else ():
        buffer.weight_loader = torch.Tensor.copy_
    load_weights(module, store(tensors))
    assert_same(module.state_dict(), tensors)


def test_tensors_keep_their_dtype_shape_and_strides(home, store):
    stored = {"cast": W, "one": torch.tensor([2.0]), "image": torch.randn(2, 3, 4, 5), "turned": W, "none": W[:0]}
    expected = stored | {"cast": W.bfloat16(), "one": torch.tensor(2.0), "turned": W.T.contiguous().T}
    expected["image"] = stored["image"].to(memory_format=torch.channels_last)
    module = module_of({name: nn.Parameter(torch.zeros_like(each, device=home)) for name, each in expected.items()})
    load_weights(module, store(stored))
    assert_same(module.state_dict(), expected)
    assert [each.stride() for each in module.parameters()] == [each.stride() for each in expected.values()]


def test_views_of_flat_buffers_are_not_taken_for_ties(home, store):
    flats = [torch.zeros(8, 2, device=home) for _ in range(2)]
    module = module_of({"a": nn.Parameter(flats[0][:4]), "b": nn.Parameter(flats[0][4:]), "c": flats[1][4:]})
    load_weights(module, store(stored := {"a": W, "b": 2 * W, "c": 3 * W}))
    assert_same(module.state_dict(), stored)


@pytest.mark.parametrize("built_in_inference", [False, True])
@pytest.mark.parametrize("loaded_in_inference", [False, True])
def test_inference_mode_does_not_change_what_a_tensor_is_fit_for(built_in_inference, loaded_in_inference, home, store):
    with torch.inference_mode(built_in_inference):
        module = module_of({"a": zeros(4, 2, device=home), "b": zeros(4, 2, device=home, weight_loader=copy_into)})
    with torch.inference_mode(loaded_in_inference):
        load_weights(module, store({"a": W, "b": W}))
    assert_same(module.state_dict(), {"a": W, "b": W})
    if not built_in_inference:
        (module.a * module.b).sum().backward()
        assert_same({"a": module.a.grad, "b": module.b.grad}, {"a": W, "b": W})


def test_lazy_tensors_take_the_stored_shapes(home, state, store):
    with torch.device(home):
        module = nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(2, bias=False))
    load_weights(module, store(state))
    module.eval()(torch.ones(2, 3, device=module[0].weight.device))
    assert_same(module.state_dict(), state)
    assert {type(each) for each in module.parameters()} == {nn.Parameter}


def test_an_rnn_built_on_meta_uses_the_loaded_weights(store):
    trained, module, x = nn.LSTM(2, 3), nn.LSTM(2, 3, device="meta"), torch.randn(4, 2)
    load_weights(module, store(trained.state_dict()))
    torch.testing.assert_close(module(x), trained(x), rtol=0, atol=0)


def checkpointed(module):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    return nn.Sequential(*map(checkpoint_wrapper, module))


@pytest.mark.parametrize("prefix", ["", "_orig_mod."])
@pytest.mark.parametrize(
    "wrap",
    [lambda m: m, lambda m: torch.compile(m, backend="eager"), checkpointed],
    ids=["plain", "compiled", "checkpointed"],
)
def test_wrappers_do_not_count_in_names(wrap, prefix, home, state, store):
    module = network().to(home)
    load_weights(wrap(module), store({prefix + name: each for name, each in state.items()}))
    assert_same(module.state_dict(), state)


def test_a_buffer_that_is_not_persistent_is_neither_wanted_nor_filled(store):
    module = module_of({"w": zeros(4, 2)})
    module.register_buffer("cache", torch.zeros(4, 2), persistent=False)
    assert load_weights(module, store({"w": W, "cache": W}), strict=False) == ([], ["cache"])
    assert not module.cache.any()


def test_buffers_left_on_meta_are_warned_of(store):
    module = module_of({"w": torch.empty(4, 2, device="meta")})
    module.register_buffer("alias", module.w, persistent=False)
    module.register_buffer("cache", torch.empty(2, device="meta"), persistent=False)
    with pytest.warns(UserWarning, match="still meta.*: cache$"):
        load_weights(module, store({"w": W}))
    assert torch.equal(module.alias, W)


def test_dtensors_take_their_ranks_shard(store):
    script = """
import sys, pytest, torch, pyops
from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor
from torch.testing._internal.distributed.fake_pg import FakeStore
from tests.loader.test_load_weights import W, CheckpointError, module_of

torch.distributed.init_process_group("fake", store=FakeStore(), rank=2, world_size=3)
mesh = DeviceMesh("cpu", [0, 1, 2])

def build(device):
    placements = {"rows": Shard(0), "columns": Shard(1), "whole": Replicate()}
    empty = torch.empty(8, 4, dtype=torch.bfloat16, device=device)
    shards = {name: distribute_tensor(empty.clone(), mesh, [each]) for name, each in placements.items()}
    return module_of({name: torch.nn.Parameter(each) for name, each in shards.items()})

with pytest.raises(CheckpointError, match="DTensor on the meta device.*to_empty"):
    pyops.load_weights(build("meta"), sys.argv[1])
whole = torch.arange(32.0).view(8, 4)
for module in build("cpu"), build("meta").to_empty(device="cpu"):
    pyops.load_weights(module, sys.argv[1])
    assert [each.to_local().tolist() for each in module.parameters()] == [whole[6:].tolist(), [[]] * 8, whole.tolist()]
"""
    run_forked(script, store(dict.fromkeys(["rows", "columns", "whole"], torch.arange(32.0).view(8, 4))))


def test_without_strict_names_are_reported_and_the_rest_is_filled(home, store):
    module = module_of({name: zeros(4, 2, device=home) for name in ("a", "b.c")})
    report = load_weights(module, store({"a": W, "old": W}), rename={"old": "new"}, strict=False)
    assert (report.missing_keys, report.unexpected_keys) == (["b.c"], ["old"])
    assert module.a.tolist() == W.tolist()
    assert module.b.c.is_meta if home == "meta" else not module.b.c.any()


@pytest.mark.parametrize(
    ("change", "strict", "message"),
    [
        ({"z": None}, True, "1 missing tensor: z"),
        ({"zz": W}, True, "1 unexpected tensor: zz"),
        ({"z": W.T.char()}, False, r"z \(.*shape \[2, 4\] into a parameter of shape \[4, 2\]"),
        ({"z": W}, False, r"z \(.*torch.float32 into a parameter of torch.int8"),
        ({"a": W.to(torch.float8_e4m3fn)}, False, r"a \(.*float8_e4m3fn into a parameter of torch.float32"),
        ({"tied": -W}, False, r"1 broken tie: a, tied \(.*key_filter"),
    ],
)
def test_a_mismatch_names_the_file_and_leaves_the_module_untouched(change, strict, message, home, store):
    shared = zeros(4, 2, device=home)
    module = module_of({"a": shared, "tied": shared, "z": torch.zeros(4, 2, dtype=torch.int8, device=home)})
    stored = {name: each for name, each in ({"a": W, "z": W.char()} | change).items() if each is not None}
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{message}"):
        load_weights(module, store(stored), strict=strict)
    assert all(each.is_meta if home == "meta" else not each.any() for each in module.state_dict().values())


@pytest.mark.parametrize("rename", [{"x": "a", "junk": None}, {"x": "a", "b": "b"}.get], ids=["mapping", "function"])
def test_rename_moves_and_skips_while_filter_and_slicer_see_stored_names(rename, home, store):
    module = module_of({"a": zeros(2, 2, device=home), "b": zeros(4, 2, device=home)})
    report = load_weights(
        module,
        store({"x": W, "a": W, "b": W, "junk": W}),
        rename=rename,
        key_filter=lambda name: name != "a",
        slicer=lambda name, shape: {"x": (slice(2, 4),), "b": None}[name],
    )
    assert report == ([], [])
    assert_same(module.state_dict(), {"a": W[2:], "b": W})


def test_a_filtered_tensor_counts_as_missing(store):
    module = module_of({"a": zeros(4, 2), "b": zeros(4, 2)})
    assert load_weights(module, store({"a": W, "b": W}), key_filter="a".__eq__, strict=False) == (["b"], [])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"module": {}}, TypeError, "module must be"),
        ({"rename": "a"}, TypeError, "rename must be"),
        ({"rename": lambda name: True}, TypeError, "rename gave True for 'a'"),
        ({"dtype": torch.half}, TypeError, "unexpected keyword argument 'dtype'"),
        ({"rename": {"b": "a"}}, CheckpointError, "'a' has no weight_loader .* a, b"),
        ({"rename": {"a": ("a", 0), "b": None}}, CheckpointError, "'a' has no weight_loader"),
    ],
)
def test_bad_arguments_are_refused(options, error, message, store):
    with pytest.raises(error, match=message):
        load_weights(**{"module": module_of({"a": zeros(4, 2)}), "source": store({"a": W, "b": W})} | options)


def copy_into(param, loaded):
    param.copy_(loaded)


def load_shard(param, loaded):
    default_weight_loader(param, loaded.chunk(2)[param.rank])


class EngineParameter(nn.Parameter):
    """Its constructor has arguments of its own, and its loader is a property."""

    def __new__(cls, data, **attributes):
        return super().__new__(cls, data, requires_grad=False)

    def __init__(self, data, *, rank, loader):
        self.rank, self._loader = rank, loader

    @property
    def weight_loader(self):
        return self._loader

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        return super().__torch_function__(func, types, args, kwargs or {})


class SelfLoading(nn.Parameter):
    """Its loader writes to the object that it was bound to."""

    def load(self, param, loaded):
        self.copy_(loaded[2:])


class Tagged(torch.Tensor):
    def weight_loader(self, param, loaded):
        param.copy_(loaded[2:])


@pytest.mark.parametrize("kind", ["attribute", "property", "bound", "tensor subclass"])
def test_a_parameters_own_loader_is_called_and_its_class_kept(kind, home, store):
    data = torch.zeros(2, 2, device=home)
    param = {
        "attribute": zeros(2, 2, device=home, rank=1, weight_loader=load_shard),
        "property": EngineParameter(data, rank=1, loader=load_shard),
        "bound": SelfLoading(data),
        "tensor subclass": nn.Parameter(data.as_subclass(Tagged)),
    }[kind]
    if kind == "bound":
        param.weight_loader = param.load
    module, before = module_of({"w": param}), (type(param), dict(vars(param)))
    load_weights(module, store({"w": W}))
    assert module.w.tolist() == W[2:].tolist()
    assert (type(module.w), vars(module.w)) == before


def test_a_loader_gets_the_stored_dtype_and_padding_is_zero(home, store):
    def dequantise(param, loaded):
        assert loaded.dtype == torch.int8
        param[:4] = loaded / 2

    module = module_of({"w": zeros(6, 2, device=home, weight_loader=dequantise)})
    load_weights(module, store({"w": W.char()}))
    assert_same(module.state_dict(), {"w": torch.cat([W / 2, torch.zeros(2, 2)])})


@pytest.mark.parametrize("by_shard_id", [True, False])
@pytest.mark.parametrize("stored_under", ["a", "ab"])
def test_a_loader_fuses_renamed_pieces(by_shard_id, stored_under, home, store):
    def fuse(param, loaded, shard_id=None):
        assert (shard_id is not None) == by_shard_id
        param[{"q": slice(3), "k": slice(3, 4)}[shard_id or ("q" if len(loaded) == 3 else "k")]] += loaded

    module = module_of(dict.fromkeys(["a.qk", "b.qk"], zeros(4, 2, device=home, weight_loader=fuse)))
    stored = {f"{owner}.{key}": piece for owner in stored_under for key, piece in [("q", W[:3]), ("k", W[3:])]}
    rename = {name: (f"{name[0]}.qk", name[-1]) if by_shard_id else f"{name[0]}.qk" for name in stored}
    load_weights(module, store(stored), rename=rename)
    assert_same(module.state_dict(), {"a.qk": W, "b.qk": W})


def test_a_loader_may_shape_a_lazy_parameter_itself(store):
    real, meta = (module_of({"w": nn.UninitializedParameter(device=each)}) for each in ("cpu", "meta"))
    real.w.weight_loader = meta.w.weight_loader = lambda param, loaded: default_weight_loader(param, loaded[:1])
    load_weights(real, path := store({"w": W}))
    assert_same(real.state_dict(), {"w": W[:1]})
    with pytest.raises(CheckpointError, match="UninitializedParameter on the meta device"):
        load_weights(meta, path)


def test_the_default_loader_as_an_attribute_is_still_checked_beforehand(store):
    module = module_of({name: zeros(4, 2, weight_loader=default_weight_loader) for name in "ab"})
    with pytest.raises(CheckpointError, match="1 misfit: b"):
        load_weights(module, store({"a": W, "b": W.T}))
    assert not module.a.any()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="exceptions have no notes")
def test_a_loaders_error_says_which_tensor(store):
    module = module_of({"w": zeros(3, weight_loader=copy_into)})
    with pytest.raises(RuntimeError, match=r"while loading 'w' from .*model\.safetensors"):
        load_weights(module, store({"w": W}))


def tied_module(tie, param):
    module = module_of({"a.w": param, "b.w": param})
    if tie == "data":
        module.b.w = nn.Parameter(param.data)
        vars(module.b.w).update(vars(param))
    if tie == "submodule":
        module.b = module.a
    return module


@pytest.mark.parametrize("tie", ["object", "data", "submodule"])
@pytest.mark.parametrize("names", [["a.w"], ["b.w"], ["a.w", "b.w"]], ids="+".join)
@pytest.mark.parametrize("loader", [None, torch.Tensor.add_], ids=["copied", "added by a loader"])
def test_tied_weights_are_filled_once_and_stay_tied(tie, names, loader, home, store):
    module = tied_module(tie, zeros(4, 2, device=home, weight_loader=loader))
    assert load_weights(module, store(dict.fromkeys(names, W))) == ([], [])
    assert_same(module.state_dict(), {"a.w": W, "b.w": W})
    assert module.a.w.data_ptr() == module.b.w.data_ptr()
    assert (module.a.w is module.b.w) == (tie != "data")


@pytest.mark.parametrize("tie", ["object", "data", "submodule"])
@pytest.mark.parametrize("loader", [None, copy_into])
def test_unequal_copies_of_a_tied_weight_are_refused_until_one_is_left_out(tie, loader, home, store):
    module, path = tied_module(tie, zeros(4, 2, device=home, weight_loader=loader)), store({"a.w": W, "b.w": -W})
    with pytest.raises(CheckpointError, match=r"broken tie: a\.w, b\.w"):
        load_weights(module, path)
    load_weights(module, path, key_filter="b.w".__eq__)
    assert_same(module.state_dict(), {"a.w": -W, "b.w": -W})


@every_reader
def test_copies_are_compared_by_their_bits_after_the_cast(suffix, backend, tmp_path):
    values = {"x": torch.tensor([1, float("nan")]), "y": torch.tensor(2.0), "z": torch.ones(0)}
    params = {name: zeros(*each.shape) for name, each in values.items()}
    module = module_of({f"{owner}.{name}": each for owner in "ab" for name, each in params.items()})
    for owner, dtype in [("a", torch.float32), ("b", torch.float64)]:
        save(tmp_path / f"{owner}.{suffix}", {f"{owner}.{name}": each.to(dtype) for name, each in values.items()})
    load_weights(module, tmp_path, backend=backend)
    assert_same(module.b.state_dict(), values)


def test_parameters_that_share_data_each_use_their_own_loader(home, store):
    module = tied_module("data", zeros(2, 2, device=home))
    vars(module.b.w).update(rank=1, weight_loader=load_shard)
    load_weights(module, store({"b.w": W}))
    assert_same(module.state_dict(), {"a.w": W[2:], "b.w": W[2:]})


def test_a_tied_weight_that_is_not_stored_is_missing_under_both_names(store):
    assert load_weights(tied_module("object", zeros(1)), store({"c": W}), strict=False) == (["a.w", "b.w"], ["c"])


@pytest.mark.parametrize(
    ("stored", "k_and_v", "categories"),
    [
        ({"attn.k_scale": 2, "attn.v_scale": 3}, [2, 3], []),
        ({"k_scale": 2, "v_scale": 3}, [2, 3], []),
        ({"k_proj.k_scale": 2, "v_proj.v_scale": 3}, [2, 3], []),
        ({"kv_scale": 5}, [5, 5], [DeprecationWarning]),
        ({"kv_scale": 5, "k_scale": 2}, [2, 5], [DeprecationWarning]),
        ({"kv_scale": 5, "v_proj.v_scale": 3}, [5, 3], [DeprecationWarning]),
        ({"kv_scale": 5, "k_scale": 2, "v_scale": 3}, [2, 3], [DeprecationWarning]),
        ({"k_scale": 2, "v_scale": 3, "other.k_scale": 7, "other.kv_scale": 7}, [2, 3], [UserWarning]),
    ],
)
def test_kv_cache_scales_find_their_parameters_with_one_warning_at_most(stored, k_and_v, categories, home, store):
    layers = ["0.self_attn", "1.self_attn"]
    module = module_of({f"{layer}.attn.{of}_scale": zeros(device=home) for layer in layers for of in "kv"})
    path = store({f"{layer}.{name}": torch.tensor(float(value)) for layer in layers for name, value in stored.items()})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert load_weights(module, path) == ([], [])
    assert [each.item() for each in module.parameters()] == k_and_v * 2
    assert len({each.data_ptr() for each in module.parameters()}) == 4
    assert [(each.category, each.filename) for each in caught] == [(each, __file__) for each in categories]


def test_a_k_scale_alone_leaves_the_v_scale_missing(store):
    module = module_of({f"a.attn.{of}_scale": zeros() for of in "kv"})
    assert load_weights(module, store({"a.k_scale": torch.ones(1)}), strict=False) == (["a.attn.v_scale"], [])


def assert_loads_as_transformers_does(source, home):
    from transformers import AutoModelForCausalLM

    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.device(home):
        model = AutoModelForCausalLM.from_config(copy.deepcopy(expected.config), dtype=torch.float32).eval()
    if home == "meta":  # Its frequencies are computed, not stored.
        model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    assert load_weights(model, source) == ([], [])
    assert (model.lm_head.weight is model.model.embed_tokens.weight) == model.config.tie_word_embeddings
    token_ids = torch.arange(8)[None]
    with torch.no_grad():
        torch.testing.assert_close(model.cpu()(token_ids).logits, expected(token_ids).logits)
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_a_sharded_transformers_model_gives_the_same_logits(family, tied, home, tmp_path):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 16}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, tie_word_embeddings=tied, **sizes))
    model.bfloat16().save_pretrained(tmp_path, max_shard_size="16KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    assert_loads_as_transformers_does(tmp_path, home)


@pytest.mark.hub
def test_smollm2_from_the_hub_gives_the_same_logits():
    assert_loads_as_transformers_does("HuggingFaceTB/SmolLM2-135M-Instruct", "meta")


def test_meta_is_no_device_to_load_to(tmp_path):
    path = save(tmp_path / "model.safetensors", {"weight": torch.ones(1, 1)})
    with pytest.raises(ValueError, match="cannot be meta"):
        load_weights(torch.nn.Linear(1, 1, bias=False, device="meta"), path, device="meta")
