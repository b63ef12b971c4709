# Each target makes its own virtual environment. It needs only Python 3.11 or later.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
ARGS ?=
QEMU ?= qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu

# The dev environment has tokenizers 0.23, as transformers and litellm do. These run again with 1.x.
TOKENIZER_TESTS := tests/text/tokenizer tests/text/chat tests/text/test_processor.py tests/text/grammar/test_grammars.py \
	tests/weights/test_gguf_tokenizers.py tests/api/test_encoders.py

BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --disable-pip-version-check

.PHONY: help serve test test-ci test-all test-agents check-gpu lint format

help:
	@echo 'make serve [MODEL=id-or-folder] [ARGS="--port 8080"]   serve a model'
	@echo 'make test [ARGS="-k stream"]                           run the tests'
	@echo 'make test-ci                                           those and the exhaustive ones, with Vulkan, Chromium, emulated Arm and tokenizers 1.x'
	@echo 'make test-all                                          those, and every family on every backend'
	@echo 'make test-agents                                       run Codex and Claude Code against the server'
	@echo 'make check-gpu [ARGS="--device cuda:1"]                check and time a real GPU'
	@echo 'make lint                                              check style, types and imports'
	@echo 'make format                                            fix what ruff can'

serve: $(VENV)/.runtime
	exec $(BIN)/spurdog serve "$(MODEL)" $(ARGS)

test: $(VENV)/.dev
	$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not exhaustive' $(ARGS)

test-ci: MARKS := not matrix
test-ci test-all: $(VENV)/.arm $(VENV)/.tokenizers-1 $(VENV)/.runtime-only
	RUNTIME_ONLY_VENV=$(abspath $(VENV))/runtime-only \
		REQUIRE_TOKENIZERS=0 REQUIRE_VULKAN=1 REQUIRE_CHROMIUM=1 ARM_RUN_MODULE='$(QEMU) $(abspath $(VENV))/arm/iree/_runtime_libs/iree-run-module' \
		$(BIN)/python -m pytest -n 2 --dist loadfile -m '$(MARKS)' $(ARGS)
	REQUIRE_TOKENIZERS=1 PYTHONPATH=$(abspath $(VENV))/tokenizers-1 \
		$(BIN)/python -m pytest -n 2 --dist loadfile -m 'not exhaustive' $(TOKENIZER_TESTS)

# It needs Node.js. The agents are installed beside the tests, and get an empty home folder.
test-agents: $(VENV)/.dev
	npm install --prefix $(VENV)/agents --no-audit --no-fund @openai/codex @anthropic-ai/claude-code
	node $(VENV)/agents/node_modules/@anthropic-ai/claude-code/install.cjs
	SPURDOG_TEST_AGENTS=$(VENV)/agents/node_modules/.bin $(BIN)/python -m pytest tests/server/protocols/test_coding_agents.py $(ARGS)

check-gpu: $(VENV)/.dev
	$(BIN)/python benchmarks/gpu $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(VENV)/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

# A stamp is written last, so an interrupted step runs again.
$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(None if sys.version_info >= (3, 11) else "spurdog needs Python 3.11 or later. Name one: make PYTHON=python3.12")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

$(VENV)/.runtime: pyproject.toml $(VENV)/.created
	$(INSTALL) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml $(VENV)/.created
	$(INSTALL) -e '.[dev]'
	@touch $@ $(VENV)/.runtime

$(VENV)/.tokenizers-1: $(VENV)/.dev
	rm -rf $(VENV)/tokenizers-1
	$(INSTALL) --target $(VENV)/tokenizers-1 --no-deps 'tokenizers>=1,<2'
	@touch $@

# The install of docs/deploying.md. It is editable, so that it follows the source.
$(VENV)/.runtime-only: deploy/requirements-runtime.txt $(VENV)/.dev
	$(BIN)/python -m venv --without-pip $(VENV)/runtime-only
	$(BIN)/python -m pip --python $(VENV)/runtime-only install --disable-pip-version-check --no-compile -r $<
	$(BIN)/python -m pip --python $(VENV)/runtime-only install --disable-pip-version-check --no-deps -e .
	@touch $@

# IREE's runtime for Arm, in the version that is installed for this machine.
$(VENV)/.arm: $(VENV)/.dev
	$(INSTALL) --upgrade --target $(VENV)/arm --no-deps --only-binary :all: \
		--platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
		"$$($(BIN)/python -m pip freeze | grep -i '^iree.base.runtime==')"
	@touch $@
