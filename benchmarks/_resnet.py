"""ResNet-18 in PyTorch and in ONNX Runtime, from the same weights as the sample's."""

import numpy as np

from benchmarks.harness import optional

BLOCKS = [(f"layer{layer}.{number}", layer > 1 and not number) for layer in (1, 2, 3, 4) for number in (0, 1)]


def seeded_weights(rng):
    shapes, inputs = {"conv1": (64, 3, 7, 7)}, 64
    for name, halves in BLOCKS:
        outputs = inputs * (1 + halves)
        shapes |= {f"{name}.conv1": (outputs, inputs, 3, 3), f"{name}.conv2": (outputs, outputs, 3, 3)}
        shapes |= {f"{name}.downsample.0": (outputs, inputs, 1, 1)} if halves else {}
        inputs = outputs
    weights = {"fc.weight": rng.normal(0, 0.05, (1000, 512)), "fc.bias": rng.normal(0, 0.1, 1000)}
    for conv, shape in shapes.items():
        weights[f"{conv}.weight"] = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights |= {f"{_norm(conv)}.{name}": rng.uniform(0.5, 1.5, shape[0]) for name in ("weight", "running_var")}
        weights |= {f"{_norm(conv)}.{name}": rng.normal(0, 0.1, shape[0]) for name in ("bias", "running_mean")}
    return {name: value.astype(np.float32) for name, value in weights.items()}


def _norm(conv):
    return conv.replace("conv", "bn").replace("downsample.0", "downsample.1")


def _features(x, layer, relu, pool, add):
    """The network up to its head, in a peer's own operations. `layer` is a convolution and its normalisation."""
    x = pool(relu(layer(x, "conv1", 2)))
    for name, halves in BLOCKS:
        skip = layer(x, f"{name}.downsample.0", 2) if halves else x
        x = relu(add(layer(relu(layer(x, f"{name}.conv1", 1 + halves)), f"{name}.conv2", 1), skip))
    return x


def in_pytorch(weights, device="cpu"):
    """Eager and channels-last. It maps NHWC images to logits."""
    if (torch := optional("torch")) is None:
        return None
    functional = torch.nn.functional
    own = {name: torch.from_numpy(value).to(device) for name, value in weights.items()}
    own |= {name: each.contiguous(memory_format=torch.channels_last) for name, each in own.items() if each.ndim == 4}

    def layer(x, conv, stride):
        filters = own[f"{conv}.weight"]
        statistics = (own[f"{_norm(conv)}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        return functional.batch_norm(functional.conv2d(x, filters, None, stride, filters.shape[2] // 2), *statistics)

    @torch.inference_mode()
    def network(images):
        x = torch.from_numpy(images).to(device).permute(0, 3, 1, 2)
        x = _features(x, layer, torch.relu_, lambda x: functional.max_pool2d(x, 3, 2, 1), torch.Tensor.add_)
        return functional.linear(x.mean((2, 3)), own["fc.weight"], own["fc.bias"]).cpu().numpy()

    return network


def in_onnx_runtime(weights, images):
    """With all its graph optimisations. It returns a function of no arguments, so that NCHW costs it nothing."""
    onnx, runtime = optional("onnx"), optional("onnxruntime")
    if onnx is None or runtime is None:
        return None
    helper, nodes, planar = onnx.helper, [], np.ascontiguousarray(images.transpose(0, 3, 1, 2))

    def node(kind, *inputs, **attributes):
        nodes.append(helper.make_node(kind, inputs, [f"value{len(nodes)}"], **attributes))
        return nodes[-1].output[0]

    def layer(x, conv, stride):
        padding = weights[f"{conv}.weight"].shape[2] // 2
        y = node("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[padding] * 4)
        statistics = (f"{_norm(conv)}.{name}" for name in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", y, *statistics)

    def pool(x):
        return node("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)

    x = _features("images", layer, lambda x: node("Relu", x), pool, lambda x, y: node("Add", x, y))
    logits = node("Gemm", node("Flatten", node("GlobalAveragePool", x)), "fc.weight", "fc.bias", transB=1)
    ends = [
        [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)]
        for name, shape in (("images", planar.shape), (logits, (len(images), 1000)))
    ]
    tensors = [onnx.numpy_helper.from_array(value, name) for name, value in weights.items()]
    graph = helper.make_graph(nodes, "resnet18", *ends, tensors)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"images": planar})[0]
