"""Reading a compiled Triton kernel's resource usage and inner loop. No GPU is needed."""

import re
import subprocess
import tempfile
from collections import Counter

import triton

MATMUL_OPCODES = ("HGMMA", "IGMMA", "HMMA", "IMMA")
LABEL_OR_INSTRUCTION = re.compile(
    r"^(?P<label>\.L_x_\d+):|^\s+/\*\w+\*/\s+(?:@\S+\s+)?(?P<opcode>\w+)(?P<operands>.*)", re.M
)


def count_inner_loops(assembly):
    """Return the opcode counts of the innermost loops with the most tensor-core instructions.

    The shortest comes first. It is the main loop: another handles targets or an overflow.
    Branches inside a loop are counted as if they were always taken.
    """
    opcodes, label_indices, loops = [], {}, []
    for match in LABEL_OR_INSTRUCTION.finditer(assembly):
        if match["label"]:
            label_indices[match["label"]] = len(opcodes)
            continue
        opcodes.append(match["opcode"])
        target = re.search(r"\.L_x_\d+", match["operands"])
        if match["opcode"] == "BRA" and target and target[0] in label_indices:
            loops.append((label_indices[target[0]], len(opcodes)))
    # A failed barrier wait is retried after the kernel's exit, and branches back from there.
    exit_index = len(opcodes) - opcodes[::-1].index("EXIT")
    loops = [(begin, end) for begin, end in loops if end <= exit_index]
    loops = [(begin, end) for begin, end in loops if set(MATMUL_OPCODES) & {*opcodes[begin:end]}]
    innermost = [
        Counter(opcodes[begin:end])
        for begin, end in loops
        if not any(begin <= x and y <= end and (x, y) != (begin, end) for x, y in loops)
    ]
    matmul_counts = [sum(counts[name] for name in MATMUL_OPCODES) for counts in innermost]
    largest = [x for x, n in zip(innermost, matmul_counts, strict=True) if n == max(matmul_counts)]
    return sorted(largest, key=Counter.total) or [Counter()]


def describe_kernel(kernel, options):
    """Return the registers, spills, shared memory and instruction counts of `kernel`."""
    tools = triton.knobs.nvidia
    has_matmul = "tt.dot" in kernel.asm["ttir"]
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        description = {
            "kernel": kernel.name,
            "registers": int(re.search(r"REG:(\d+)", usage)[1]),
            "stack": int(re.search(r"STACK:(\d+)", usage)[1]),
            "shared": kernel.metadata.shared,
            "has_matmul": has_matmul,
        }
        if not has_matmul:
            return description
        command = [tools.nvdisasm.path, "-c", file.name]
        assembly = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    loops = count_inner_loops(assembly)
    opcodes = loops[0]
    scores_per_thread = options["BLOCK_B"] * options["BLOCK_V"] / (32 * kernel.metadata.num_warps)
    return description | {
        "is_quantized": options.get("center_ptr") is not None,
        "uses_tensor_cores": any(opcodes[name] for name in MATMUL_OPCODES),
        # ptxas then waits after each asynchronous matmul instruction.
        "is_serialized": opcodes["WARPGROUP"] >= 2 * (opcodes["HGMMA"] + opcodes["IGMMA"]) > 8,
        "spill_fraction": round((opcodes["LDL"] + opcodes["STL"]) / max(opcodes.total(), 1), 3),
        "instructions_per_score": round(opcodes.total() / scores_per_thread, 2),
        "longest_loop_per_score": round(loops[-1].total() / scores_per_thread, 2),
        "opcodes": dict(opcodes.most_common(18)),
    }
