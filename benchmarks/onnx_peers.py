"""ONNX Runtime and OpenVINO on the CPU. Both work in place on arrays that are bound once.

They are optional, so each is imported where it is used, and with its telemetry off.
"""

import os
import sys
from functools import partial

import torch


def _onnxruntime(model, inputs, outputs):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.intra_op_num_threads = torch.get_num_threads()
    session = ort.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    binding = session.io_binding()
    for arrays, bind in ((inputs, binding.bind_ortvalue_input), (outputs, binding.bind_ortvalue_output)):
        for name, array in arrays.items():
            bind(name, ort.OrtValue.ortvalue_from_numpy(array))
    return partial(session.run_with_iobinding, binding)


def _openvino(model, inputs, outputs):
    sys.modules["openvino.tools.ovc"] = None  # the converter reports being imported, and the runtime can do without it
    import openvino as ov

    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",  # the default is bfloat16 where the CPU has it
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    core = ov.Core()
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    for name, array in (inputs | outputs).items():
        request.set_tensor(name, ov.Tensor(array, shared_memory=True))
    return partial(request.infer, share_outputs=True)


RUNTIMES = {"onnxruntime": _onnxruntime, "openvino": _openvino}


def prepare(peer, case, nchw):
    """The peer's call, already compiled. Its images are in the row's layout, or else NCHW."""
    from benchmarks import onnx_layers

    channels_last = case.row.channels_last and not nchw
    layout = torch.channels_last if channels_last else torch.contiguous_format

    def laid_out(tensor):
        if tensor.ndim == 4:
            return tensor.clone(memory_format=layout)
        return tensor.clone(memory_format=torch.contiguous_format)

    def named(letter, tensors):
        in_memory = (t.permute(0, 2, 3, 1) if channels_last and t.ndim == 4 else t for t in tensors)
        return {f"{letter}{number}": tensor.numpy() for number, tensor in enumerate(in_memory)}

    results = list(map(laid_out, case.blank_results()))
    inputs, outputs = named("x", (laid_out(_as_onnx_takes(x)) for x in case.peer_inputs)), named("y", results)
    run = RUNTIMES[peer](onnx_layers.model(case, inputs, outputs, channels_last), inputs, outputs)

    def call():
        run()
        return results

    call.keeps_alive = inputs
    return call


def _as_onnx_takes(x):
    """The index of a 2x2 pool counts through the whole tensor there, and not through each plane."""
    if x.dtype is not torch.int64 or x.ndim != 4:
        return x
    batch, channels, height, width = x.shape
    return x + 4 * height * width * torch.arange(batch * channels).view(batch, channels, 1, 1)
