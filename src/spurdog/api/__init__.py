"""`LLM`: the only place that wires the compiler, runtime, text and engine together."""
