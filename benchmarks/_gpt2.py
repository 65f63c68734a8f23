"""GPT-2 in PyTorch and in ONNX Runtime, from the same weights as the sample's.

Each gives a function of some tokens and how many came before them, which returns the next token's logits. It keeps its
own cache, and may be called again for a position that it has had.
"""

import itertools

import numpy as np

from benchmarks.harness import optional


def in_pytorch(model):
    """Eager, with its fused attention, and a cache that is written in place."""
    if (torch := optional("torch")) is None:
        return None
    functional, heads, (positions, width) = torch.nn.functional, model["heads"], model["wpe"].shape
    layers = [{name: [*map(torch.tensor, pair)] for name, pair in each.items()} for each in model["layers"]]
    words, places, *last = map(torch.tensor, (model["wte"], model["wpe"], *model["ln_f"]))
    cache = torch.zeros(len(layers), 2, 1, heads, positions, width // heads)

    def norm(x, weight, bias):
        return functional.layer_norm(x, (width,), weight, bias)

    def linear(x, weight, bias):
        return torch.addmm(bias, x, weight)

    @torch.inference_mode()
    def step(tokens, start):
        end = start + len(tokens)
        x = words[torch.from_numpy(tokens)] + places[start:end]
        for layer, both in zip(layers, cache, strict=True):
            qkv = linear(norm(x, *layer["ln_1"]), *layer["attn.c_attn"]).view(len(x), 3, 1, heads, -1)
            qkv = qkv.permute(1, 2, 3, 0, 4)
            both[..., start:end, :] = qkv[1:]
            mixed = functional.scaled_dot_product_attention(qkv[0], *both[..., :end, :], is_causal=not start)
            x = x + linear(mixed[0].transpose(0, 1).reshape(x.shape), *layer["attn.c_proj"])
            inner = functional.gelu(linear(norm(x, *layer["ln_2"]), *layer["mlp.c_fc"]), approximate="tanh")
            x = x + linear(inner, *layer["mlp.c_proj"])
        return functional.linear(norm(x[-1:], *last), words)[0].numpy()

    return step


def _graph(onnx, model):
    helper, nodes, tensors, numbers = onnx.helper, [], [], itertools.count()
    heads, width = model["heads"], model["wpe"].shape[1]

    def named(value):
        if isinstance(value, str):
            return value
        tensors.append(onnx.numpy_helper.from_array(np.asarray(value), f"weight{len(tensors)}"))
        return tensors[-1].name

    def node(kind, *inputs, count=1, **attributes):
        outputs = [f"value{next(numbers)}" for _ in range(count)]
        nodes.append(helper.make_node(kind, [*map(named, inputs)], outputs, **attributes))
        return outputs[0] if count == 1 else outputs

    def linear(x, weight, bias):
        return node("Add", node("MatMul", x, weight), bias)

    x = node("Add", node("Gather", model["wte"], "tokens"), node("Gather", model["wpe"], "positions"))
    pasts, presents = [f"past{number}" for number in range(len(model["layers"]))], []
    for layer, past in zip(model["layers"], pasts, strict=True):
        normal, options = node("LayerNormalization", x, *layer["ln_1"]), {"num_heads": heads, "unidirectional": 1}
        mixed, present = node(
            "Attention", normal, *layer["attn.c_attn"], "", past, count=2, domain="com.microsoft", **options
        )
        presents.append(present)
        x = node("Add", x, linear(mixed, *layer["attn.c_proj"]))
        inner = node("MatMul", node("LayerNormalization", x, *layer["ln_2"]), layer["mlp.c_fc"][0])
        inner = node("FastGelu", inner, layer["mlp.c_fc"][1], domain="com.microsoft")
        x = node("Add", x, linear(inner, *layer["mlp.c_proj"]))
    last = node("LayerNormalization", node("Gather", x, np.int64(-1), axis=1), *model["ln_f"])
    logits, kinds = node("MatMul", last, model["wte"].T), onnx.TensorProto
    inputs = [helper.make_tensor_value_info(name, kinds.INT64, (1, "new")) for name in ("tokens", "positions")]
    inputs += [helper.make_tensor_value_info(x, kinds.FLOAT, (2, 1, heads, "old", width // heads)) for x in pasts]
    outputs = [helper.make_tensor_value_info(name, kinds.FLOAT, None) for name in (logits, *presents)]
    return helper.make_graph(nodes, "gpt2", inputs, outputs, tensors)


def in_onnx_runtime(model):
    """With all its graph optimisations, and its own operators for GPT-2's attention and GELU."""
    onnx, runtime = optional("onnx"), optional("onnxruntime")
    if onnx is None or runtime is None:
        return None
    sets = [onnx.helper.make_opsetid("", 17), onnx.helper.make_opsetid("com.microsoft", 1)]
    stored = onnx.helper.make_model(_graph(onnx, model), opset_imports=sets, ir_version=8).SerializeToString()
    session = runtime.InferenceSession(stored, providers=["CPUExecutionProvider"])
    empty = np.zeros((2, 1, model["heads"], 0, model["wpe"].shape[1] // model["heads"]), np.float32)
    caches = {0: [empty] * len(model["layers"])}

    def step(tokens, start):
        given = {"tokens": tokens[None], "positions": start + np.arange(len(tokens))[None]}
        given |= {f"past{number}": each for number, each in enumerate(caches[start])}
        logits, *caches[start + len(tokens)] = session.run(None, given)
        return logits[0]

    return step
