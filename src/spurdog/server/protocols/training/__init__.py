"""The routes that an RL trainer drives, in SGLang's and vLLM's formats."""
