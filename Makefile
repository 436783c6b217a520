# Every target sets up what it needs. Downloads and builds go to .venv and $(CACHE).
PYTHON ?= python3
CACHE ?= .cache
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
VLLM_VERSION ?= 0.35.0

BIN := .venv/bin
VLLM_NAME := $(if $(filter 0.35.0,$(VLLM_VERSION)),vllm,vllm-$(VLLM_VERSION))
VLLM := $(abspath $(or $(ORCHESTRATOR_TEST_VLLM),$(CACHE)/$(VLLM_NAME)))
SGLANG := $(abspath $(or $(ORCHESTRATOR_TEST_SGLANG),$(CACHE)/sglang))
NATIVE_SOURCES := setup.py $(shell find csrc -type f)

unexport PYTHONDONTWRITEBYTECODE

.PHONY: serve test test-slow test-vllm test-vllm-oldest test-tpu test-tpu-sample test-gpu test-deploy test-cluster bench bench-gpu lint dashboards vllm

serve: .venv/.serve
	$(BIN)/orchestrator serve $(MODEL) $(ARGS)

test: .venv/.dev
	$(BIN)/pytest $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest -m 'slow and not gpu' $(ARGS)

test-vllm: .venv/.dev vllm
	ORCHESTRATOR_TEST_VLLM=$(VLLM) $(BIN)/pytest -m vllm $(ARGS)

test-vllm-oldest: .venv/.dev
	PYTHON=$(PYTHON) scripts/build-vllm-cpu $(CACHE)/vllm-0.32.0 0.32.0 --validator-only
	ORCHESTRATOR_TEST_VLLM=$(CACHE)/vllm-0.32.0 $(BIN)/pytest -m vllm tests/backends/test_real_vllm.py \
		-k 'every_command_that_we_print and (GLM or Qwen3-8B or Qwen3-Next or gpt-oss)' $(ARGS)

.PHONY: test-sglang test-sglang-all
test-sglang-all: export ORCHESTRATOR_TEST_ALL := true
test-sglang test-sglang-all: .venv/.dev
	PYTHON=$(PYTHON) scripts/build-sglang-cpu $(SGLANG)
	ORCHESTRATOR_TEST_SGLANG=$(SGLANG) $(BIN)/pytest -m sglang $(ARGS)

test-tpu: TPU_TESTS := tpu
test-tpu-sample: TPU_TESTS := tpu and sample
test-tpu test-tpu-sample: .venv/.dev
	scripts/build-tpu-cpu $(CACHE)/tpu
	ORCHESTRATOR_TEST_TPU=$(CACHE)/tpu $(BIN)/pytest -m '$(TPU_TESTS)' tests/tpu $(ARGS)

test-gpu: .venv/.dev
	command -v vllm >/dev/null || $(BIN)/pip install --quiet --editable '.[serve,vllm]'
	$(BIN)/pytest -m gpu $(ARGS)

test-deploy: .venv/.dev
	scripts/install-deploy-tools $(CACHE)/deploy
	ORCHESTRATOR_TEST_DEPLOY_TOOLS=$(CACHE)/deploy $(BIN)/pytest -m deploy $(ARGS)

# With ORCHESTRATOR_TEST_KUBECONFIG, it uses that cluster and its KubeRay, and starts no node.
test-cluster: export ORCHESTRATOR_TEST_DEPLOY_TOOLS := $(abspath $(CACHE)/deploy)
test-cluster: export ORCHESTRATOR_TEST_NODE_TOOLS := $(abspath $(CACHE)/node)
test-cluster: .venv/.dev
	scripts/install-deploy-tools $(CACHE)/deploy
	scripts/install-node-tools $(CACHE)/node
ifdef ORCHESTRATOR_TEST_KUBECONFIG
	$(BIN)/pytest -m cluster tests/cluster $(ARGS)
else
	$(BIN)/python -m tests.cluster.images
	scripts/with-node $(CACHE)/deploy $(CACHE)/node $(BIN)/pytest -m cluster tests/cluster $(ARGS)
endif

# A missed target fails the run, but only after every figure has been printed.
bench: .venv/.dev
	PYTHON=$(PYTHON) scripts/build-llama-cpp $(CACHE)/llama.cpp
	PYTHON=$(PYTHON) scripts/install-sglang-router $(CACHE)/sglang-router
	missed=0; for benchmark in 'serving.path_cost $(CACHE)/sglang-router' latency.calibrated \
		kernels long_context 'peers.llama_cpp $(CACHE)/llama.cpp $(ARGS)' peers.first_pick \
		peers.dcp peers.scaling peers.maxtext routing; \
		do $(BIN)/python -m benchmarks.$$benchmark || missed=1; done; exit $$missed

bench-gpu: .venv/.dev
	$(BIN)/python -m benchmarks.gpu_attention $(ARGS)

dashboards: .venv/.dev
	$(BIN)/python -m dashboards

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

vllm:
	PYTHON=$(PYTHON) scripts/build-vllm-cpu $(VLLM) $(VLLM_VERSION)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.serve: EXTRAS := serve
.venv/.dev: EXTRAS := serve,dev
.venv/.serve .venv/.dev: pyproject.toml constraints.txt $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt \
		--editable '.[$(EXTRAS)]'
	touch .venv/.serve $@
