"""Compiles the Triton kernel for a device that is not there, and checks the code. A program: `sm90` or `ascend`."""

import math
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from npu_probe.summary import fused, fused_trial
from npu_probe.summary.triton_kernel import summarize


def trial_variants(tuning):
    """The first is that of a contiguous bfloat16 tensor."""
    return [fused._lay_out_for(case.tensor, case.box, case.rows, tuning).variant for case in fused_trial.cases()]


class AbsentH100:
    """As much of a driver as compiling needs."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)


def resources(compiled):
    """Registers for each thread, and the bytes that it spills."""
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())


def compile_for(*arguments):
    return summarize.run(*arguments, grid=(1,), warmup=True, **fused.COMPILER_OPTIONS["cuda"])


def sm90():
    triton.runtime.driver.set_active(AbsentH100())
    kernels = [compile_for(*fused.stand_ins(each)) for each in trial_variants(fused.GPU)]
    for compiled in kernels:
        registers, spilled = resources(compiled)
        print(f"{registers} registers, {spilled} bytes spilled, {compiled.metadata.shared} bytes shared")
        assert registers <= (128 if compiled is kernels[0] else 168)  # four programs on a multiprocessor, or three
        assert spilled <= 64
        assert compiled.metadata.shared <= 16 << 10
        assert ".f64" not in compiled.asm["ptx"]
    for compiled in kernels[:2]:
        assert re.search(r"tt\.load.*4096x!tt\.ptr|tt\.load.*256x16x!tt\.ptr", compiled.asm["ttgir"])
        assert compiled.asm["ptx"].count("ld.global.v4") >= 8

    # Real launches find the kernel that `plan` has built, whatever their sizes.
    found = []
    fused.enqueue = lambda programs, *arguments: found.append(compile_for(*arguments))
    constants = fused.Constants(torch.device("cpu"))
    for shape in [(1,), (16,), (4097,), (3, 2**16), (2**32 + 1,)]:
        x = torch.empty(shape, dtype=torch.bfloat16)  # never touched, so it takes no memory
        launch = fused._lay_out_for(x, None, False, fused.GPU)
        launch.run(x, torch.empty(launch.nbytes, dtype=torch.uint8), constants)
    assert len(found) == 5 and all(compiled is kernels[0] for compiled in found)


def lowered(variant):
    """For a 910B4, as far as triton-ascend goes without CANN's compiler: Triton's own IR, and linalg."""
    from triton._C.libtriton import ir
    from triton.backends.ascend import compiler
    from triton.runtime.jit import mangle_type

    signature = {
        parameter.name: parameter.annotation_type or mangle_type(argument)
        for parameter, argument in zip(summarize.params, fused.stand_ins(variant), strict=True)
        if not parameter.is_constexpr
    }
    backend, context = compiler.AscendBackend(GPUTarget("npu", "Ascend910B4", 0)), ir.context()
    options = backend.parse_options(fused.COMPILER_OPTIONS["npu"])
    assert options.multibuffer is False
    ir.load_dialects(context)
    backend.load_dialects(context)
    source = triton.compiler.ASTSource(summarize, signature, variant._asdict())
    module = source.make_ir(options, backend.get_codegen_implementation(), backend.get_module_map(), context)
    metadata = {"hash": "test", **vars(options)}
    module = compiler.make_ttir(module, metadata, options)
    return str(module), compiler.ttir_to_linalg(module, metadata, options, named_ops=True)


def live_bytes(linalg):
    """The most bytes of tensors that are live at once. An estimate: CANN's compiler decides where they lie.

    A tensor lives from its definition to its last use, or to the end of a loop that uses it and began after it.
    """
    lines, ranges, current, blocks = linalg.splitlines(), [], {}, []
    for number, line in enumerate(lines):
        if line.strip().startswith("}") and blocks:
            for each in blocks.pop()[2]:
                each[1] = number
        defined, _, rest = line.partition(" = ") if line.strip().startswith("%") else ("", "", line)
        for each in filter(None, map(current.get, re.findall(r"%\w+", rest))):
            each[1] = number
            loops = [used for start, is_loop, used in blocks if is_loop and start > each[0]]
            if loops:
                loops[0].append(each)
        if line.rstrip().endswith("{"):
            blocks.append((number, "scf.for" in line, []))
        types = re.findall(r"(?:tensor|memref)<([\dx]+)x[a-z]+(\d+)>", line)
        carried = re.findall(r"(%arg\w+) = ", rest)  # a loop's tensors, whose types follow the arrow
        for name in re.findall(r"%\w+", defined) + carried:
            current.pop(name, None)
        if types and defined and "tensor.empty" not in line:
            results = types if "scf." in line else types[-1:]
            size = sum(math.prod(map(int, shape.split("x"))) * max(int(bits) // 8, 1) for shape, bits in results)
            ranges.append([number, number, size])
            current[re.search(r"%\w+", defined)[0]] = ranges[-1]
    return max(sum(size for first, last, size in ranges if first <= at <= last) for at in range(len(lines)))


def ascend():
    for variant in trial_variants(fused.ASCEND):
        source, linalg = lowered(variant)
        assert "linalg.reduce" in linalg
        without_constants = re.sub(r"(?m)^    %\w+ = linalg.fill.*$", "", linalg)  # which stand outside every loop
        print(f"{live_bytes(without_constants)} bytes live, {live_bytes(linalg)} with a tensor for each constant")
        assert 16 << 10 < live_bytes(without_constants) <= 96 << 10
        assert live_bytes(linalg) <= 192 << 10  # the limit without double buffers
        # What its documentation lists as missing.
        assert not re.search(r"f64|atomic|arith\.(divui|remui|uitofp)", source)
        assert not re.search(r"arith\.(select|remsi).*tensor<\S*xi64>", source)
        if variant.RUN == 0:
            assert "ExtractedLoadOrStore" not in linalg  # which reads an element at a time


if __name__ == "__main__":
    {"sm90": sm90, "ascend": ascend}[sys.argv[1]]()
