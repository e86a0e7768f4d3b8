"""Every published figure: what is measured, and what it stands beside."""

from dataclasses import dataclass, replace

LLAMA = "llama-3.1-8b"  # Folders of bench/models.
_QWEN = "qwen3-8b"
_GPT_OSS = "gpt-oss-20b"
FP8 = ("--quantization=fp8", "--kv-cache-dtype=fp8")


@dataclass(frozen=True)
class Step:
    model: str
    phase: str
    batch: int
    length: int
    flags: tuple[str, ...] = ()


@dataclass(frozen=True)
class Throughput:
    input: int
    output: int
    model: str = LLAMA
    flags: tuple[str, ...] = FP8


@dataclass(frozen=True)
class Http:
    """Measures its own baseline: the same requests without a server."""

    input: int
    output: int
    clients: int


@dataclass(frozen=True)
class Kernel:
    name: str  # As `kernel_bench figures` prints it.


@dataclass(frozen=True)
class StartUp:
    model: str


@dataclass(frozen=True)
class Cpu:
    """Measures its own baseline, llama.cpp."""

    weights: str
    phase: str
    batch: int


@dataclass(frozen=True)
class Baseline:
    name: str
    published: float | None = None  # A peer's own figure, which is not measured here.
    vendor: str | None = None  # What to ask bench/kernel_baselines.py for.


@dataclass(frozen=True)
class Figure:
    name: str
    label: str
    work: Step | Throughput | Http | Kernel | StartUp | Cpu
    baseline: Baseline | None

    @property
    def needs_gpu(self) -> bool:
        return not isinstance(self.work, Cpu)


@dataclass(frozen=True)
class Table:
    name: str  # As marked in docs/performance.md.
    heading: str  # Of its first column.
    figures: list[Figure]
    chart_title: str | None = None  # Absent if the chart leaves it out.
    lower_is_better: bool = False


def _throughput(input_tokens: int, output_tokens: int, published: float) -> Figure:
    return Figure(
        f"throughput-{input_tokens}-{output_tokens}",
        f"{input_tokens:,} in, {output_tokens:,} out",
        Throughput(input_tokens, output_tokens),
        Baseline("TensorRT-LLM 1.0", published=published),
    )


_STEPS = {
    "decode-1": ("Decode, batch 1, context 256", "decode", 1, 256),
    "decode-64": ("Decode, batch 64, context 1,024", "decode", 64, 1024),
    "prefill": ("Prefill, 4 × 2,048", "prefill", 4, 2048),
}


def _step(family: str, step: str, weights: str, model: str, *flags: str) -> Figure:
    label, phase, batch, length = _STEPS[step]
    return Figure(
        f"{family}-{step}-{weights}",
        f"{label}, {weights.upper()}",
        Step(model, phase, batch, length, flags),
        Baseline("Vendor floor", vendor=f"floor:{model}:{weights}:{phase}:{batch}:{length}"),
    )


def _model_step(model: str, title: str, step: str, prefix: str = "") -> Figure:
    label, phase, batch, length = _STEPS[step]
    work = Step(model, phase, batch, length)
    return Figure(f"{prefix}{model}-{step}", f"{title}: {label.lower()}", work, None)


def _experts_step(model: str, title: str, step: str, baseline: Baseline | None = None) -> Figure:
    return replace(_model_step(model, title, step, "experts-"), baseline=baseline)


def _portable_step(kernels: str, step: str) -> Figure:
    label, phase, batch, length = _STEPS[step]
    work = Step(LLAMA, phase, batch, length, (f"--kernels={kernels}",))
    return Figure(f"{kernels}-{step}".replace("_", "-"), f"{label}, `{kernels}`", work, None)


def _kernel(name: str, label: str, baseline: Baseline) -> Figure:
    return Figure(f"kernel-{name.replace('_', '-')}", label, Kernel(name), baseline)


def _cpu(weights: str, peer: str) -> list[Figure]:
    works = [
        ("prefill", "Prefill, 512", "prefill", 1),
        ("decode-1", "Decode, context 128", "decode", 1),
        ("decode-16", "Decode, batch 16", "decode", 16),
    ]
    return [
        Figure(
            f"cpu-{name}-{weights}",
            f"{label}, {weights.upper()}",
            Cpu(weights, phase, batch),
            Baseline(peer),
        )
        for name, label, phase, batch in works
    ]


_CUDNN_DECODE = "cudnn:decode:64:2048"

TABLES = [
    Table(
        "throughput",
        "Output tokens a second",
        [
            _throughput(128, 128, 28312),
            _throughput(1000, 1000, 15220),
            _throughput(2048, 128, 3450),
            _throughput(2048, 2048, 9305),
            Figure(
                "http",
                "256 HTTP streams, 1,000 in and out",
                Http(1000, 1000, clients=256),
                Baseline("Warploom offline"),
            ),
        ],
        "Llama-3.1-8B with FP8 weights and cache, output tokens a second",
    ),
    Table(
        "llama",
        "Llama-3.1-8B, tokens a second",
        [
            _step("llama", "decode-1", "bf16", LLAMA),
            _step("llama", "decode-1", "fp8", LLAMA, "--quantization=fp8"),
            _step("llama", "decode-64", "bf16", LLAMA),
            _step("llama", "prefill", "bf16", LLAMA),
            _step("llama", "prefill", "fp8", LLAMA, "--quantization=fp8"),
        ],
        "Llama-3.1-8B, one batch, tokens a second",
    ),
    Table(
        "qwen",
        "Qwen3-8B, tokens a second",
        [
            _step("qwen", step, weights, model)
            for step in _STEPS
            for weights, model in (("bf16", _QWEN), ("fp8", f"{_QWEN}-fp8"))
        ],
    ),
    Table(
        "kernels",
        "Kernel",
        [
            _kernel(
                "attention_prefill",
                "Causal attention, 4 × 4,096, TFLOP/s",
                Baseline("cuDNN", vendor="cudnn:prefill:4:4096"),
            ),
            _kernel(
                "attention_decode",
                "Decode attention, 64 × 2,048, GB/s",
                Baseline("cuDNN", vendor=_CUDNN_DECODE),
            ),
            _kernel(
                "attention_decode_fp8",
                "Decode attention, FP8 cache, GB/s",
                Baseline("cuDNN in BF16", vendor=_CUDNN_DECODE),
            ),
            _kernel(
                "attention_decode_uneven",
                "Decode attention, uneven lengths, GB/s",
                Baseline("cuDNN on even lengths", vendor=_CUDNN_DECODE),
            ),
            _kernel(
                "gemm_block_fp8",
                "Block-scaled FP8, 4,096 × 7,168 × 16,384, TFLOP/s",
                Baseline("DeepGEMM on an H800", published=1426),
            ),
        ],
    ),
    Table(
        "experts",
        "Tokens a second",
        [
            _experts_step(
                "qwen3-30b-a3b", "Qwen3-30B-A3B", "decode-1", Baseline("SGLang", published=200)
            ),
            _experts_step(_GPT_OSS, _GPT_OSS, "decode-1", Baseline("vLLM", published=247)),
            Figure(
                f"experts-{_GPT_OSS}-1000-1000",
                f"{_GPT_OSS}: 1,000 in, 1,000 out",
                Throughput(1000, 1000, _GPT_OSS, flags=()),
                Baseline("TensorRT-LLM", published=11557),
            ),
            *(_experts_step("deepseek-v2-lite", "DeepSeek-V2-Lite", step) for step in _STEPS),
        ],
    ),
    Table(
        "expert-kernels",
        "Kernel",
        [
            _kernel(
                "latent_16_heads",
                "Latent decode, 16 heads, GB/s",
                Baseline("FlashMLA", published=3000),
            ),
            _kernel(
                "latent_128_heads",
                "Latent decode, 128 heads, 2 tokens, TFLOP/s",
                Baseline("FlashMLA", published=660),
            ),
            _kernel(
                "grouped_fp8_contiguous",
                "Grouped FP8, 4 × 8,192 rows, TFLOP/s",
                Baseline("DeepGEMM", published=1346),
            ),
            _kernel(
                "grouped_fp8_masked",
                "Grouped FP8, 16 × 32 rows, GB/s",
                Baseline("DeepGEMM", published=2836),
            ),
            *(
                _kernel(
                    f"grouped_bf16_{rows}",
                    f"Qwen3-30B-A3B's layer, {rows} rows an expert, TFLOP/s",
                    Baseline("PyTorch", vendor=f"experts:{rows}"),
                )
                for rows in (8, 64, 512)
            ),
        ],
    ),
    Table(
        "int4",
        "Tokens a second",
        [
            *(_model_step(f"{LLAMA}-int4", "Llama-3.1-8B", step) for step in _STEPS),
            _model_step("llama-3.1-70b-int4", "Llama-3.1-70B", "decode-1"),
        ],
    ),
    Table(
        "hybrids",
        "Tokens a second",
        [
            *(_model_step("qwen3.5-9b", "Qwen3.5-9B", step) for step in _STEPS),
            _model_step("qwen3.5-35b-a3b", "Qwen3.5-35B-A3B", "decode-1"),
        ],
    ),
    Table(
        "portable",
        "Llama-3.1-8B, tokens a second",
        [
            _portable_step(kernels, step)
            for step in ("decode-1", "prefill")
            for kernels in ("portable", "sm_89", "sm_80", "sm_75")
        ],
    ),
    Table(
        "start-up",
        "Seconds",
        [
            Figure(
                "start-up",
                "From process start to first text",
                StartUp(LLAMA),
                Baseline("vLLM on an L40S", published=82),
            )
        ],
        lower_is_better=True,
    ),
    Table(
        "cpu",
        "Tokens a second",
        [*_cpu("bf16", "llama.cpp"), *_cpu("int8", "llama.cpp, Q8_0")],
        "SmolLM2-135M on two CPU threads, tokens a second",
    ),
    Table("cpu-int4", "Tokens a second", _cpu("int4", "llama.cpp, Q4_0")),
]

# The README's sentences, by figure.
HEADLINES = {
    "throughput-128-128": "Llama-3.1-8B in FP8 writes {ours} tokens a second on an H100, at 128 "
    "tokens in and out. TensorRT-LLM publishes {baseline}.",
    "llama-decode-1-bf16": "Llama-3.1-8B in BF16 decodes {ours} tokens a second for one user on "
    "an H100. The kernels of cuBLAS and cuDNN alone would allow {baseline}.",
    "start-up": "An 8B model's first text comes {ours} s after the process starts.",
    "cpu-decode-1-bf16": "On two CPU threads, SmolLM2-135M in BF16 decodes {ours} tokens a second, "
    "and {baseline} in llama.cpp.",
}

FIGURES = [figure for table in TABLES for figure in table.figures]
