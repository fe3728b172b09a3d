# Each target sets up what it needs in .venv, so a fresh clone needs only Python and a C++ compiler.

PYTHON ?= python3
VENV ?= .venv
DIST ?= dist

# The editable install rebuilds on import, with the ninja that is on the path.
export PATH := $(abspath $(VENV))/bin:$(PATH)
export ORT_DISABLE_TELEMETRY := 1
export HF_HUB_DISABLE_TELEMETRY := 1
export OPENVINO_TELEMETRY_OPTOUT := 1

python := $(VENV)/bin/python
install := $(python) -m pip install --quiet
editable := $(install) --no-build-isolation --editable
hub_files := config.json model.safetensors tokenizer.json tokenizer_config.json

.PHONY: demo test language-models bench-generation corpus bench gpu-check wheel

demo: $(VENV)/.demo
	$(python) examples/digits/demo.py

# TORCH=1 adds PyTorch and its companions, without which their tests and benchmarks are skipped.
torch := $(if $(TORCH),$(VENV)/.torch)

test: $(VENV)/.test $(VENV)/.quantizer $(torch)
	$(if $(ARGS),,tests/native/run)
	$(python) -m pytest $(or $(ARGS),--numprocesses auto --dist loadfile)

language-models: $(VENV)/.test $(VENV)/.torch
	$(python) -P tests/support/language_models.py $(ARGS)

bench-generation: $(VENV)/.bench $(VENV)/.torch
	$(install) --group generation-peers
	$(python) -P tests/support/language_models.py \
	  smollm2 smollm2-int8 smollm2-optimum smollm2-ir smollm2-ir-int8
	$(python) -m benchmarks.generation $(ARGS)

corpus: | $(python)
	$(python) -P tests/support/corpus.py $(ARGS)

bench: $(VENV)/.bench $(torch)
	$(VENV)/bin/hf download --quiet Xenova/all-MiniLM-L6-v2 onnx/model.onnx
	$(python) -m benchmarks $(ARGS)

# Once these packages are installed, it needs no network.
gpu-check: $(VENV)/.test $(VENV)/.pytorch
	HF_HUB_OFFLINE=1 $(python) -m benchmarks.gpu $(ARGS)

# Arm NN is left out, because its adapter works only with the system's own version of it.
wheel: $(VENV)/.wheel
	rm -rf build/wheel
	$(python) -m build --wheel --no-isolation --outdir build/wheel/plain \
	  -Cbuild-dir=build/wheel -Csetup-args=-Darmnn=disabled
	$(python) -m auditwheel repair --wheel-dir $(DIST) build/wheel/plain/*.whl

$(python):
	$(PYTHON) -m venv $(VENV)

$(VENV)/.build: pyproject.toml | $(python)
	$(install) 'pip>=25.1'
	$(install) --group build
	touch $@

$(VENV)/.demo: $(VENV)/.build
	$(editable) .
	touch $@

$(VENV)/.pytorch: $(VENV)/.build
	$(install) --group torch
	$(editable) '.[export,torch]'
	touch $@

$(VENV)/.torch: $(VENV)/.pytorch
	$(VENV)/bin/hf download --quiet sentence-transformers/all-MiniLM-L6-v2 \
	  $(hub_files) modules.json 1_Pooling/config.json sentence_bert_config.json
	$(VENV)/bin/hf download --quiet cross-encoder/ms-marco-MiniLM-L6-v2 $(hub_files)
	touch $@

$(VENV)/.wheel: $(VENV)/.build
	$(install) --group wheel
	touch $@

$(VENV)/.quantizer: $(VENV)/.build
	$(install) --group quantizer
	$(install) --no-deps 'litert-quantizer>=0.11,<0.12'
	touch $@

$(VENV)/.test $(VENV)/.bench: $(VENV)/.%: $(VENV)/.build
	$(install) --group $*
	$(editable) '.[generate,grpc,onnx,openvino,plot,serve,text,tracing]'
	touch $@
