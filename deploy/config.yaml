# Each key is a flag of `spurdog serve`.
on-demand: true
port: 8000
kv-cache-dir: ~/kv-cache
auto-truncate: true

# Models to keep loaded:
# model: [chat=HuggingFaceTB/SmolLM2-360M-Instruct]
# default-model: chat

# Sampling defaults, in place of each model's own:
# override-generation-config:
#   temperature: 0.7
