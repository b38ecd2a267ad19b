PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
ALL := .venv-all
OLD := .venv-tflite-runtime
# tflite-runtime 2.14 has no wheels after Python 3.11.
OLD_PYTHON ?= $(PYTHON)
# test-all installs every extra in pyproject.toml but these. tflite-runtime needs numpy 1, and the peers an older LiteRT.
LEFT_OUT := lint peers tflite-runtime
DECLARED = $(shell $(PYTHON) -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies'])")

# The tests start many processes on every core. None should compile quantkit again, or keep idle BLAS threads spinning.
unexport PYTHONDONTWRITEBYTECODE
test test-all: export OPENBLAS_NUM_THREADS := 1

.PHONY: demo test test-all lint docs clean

demo: $(VENV)/.core
	$(BIN)/quantkit demo

test: $(VENV)/.test
	$(BIN)/pytest -q -n auto --dist worksteal -m "not slow"

test-all: $(ALL)/.done $(OLD)/.done
	EXPECT_ALL_EXTRAS=1 TFLITE_RUNTIME_PYTHON=$(OLD)/bin/python $(ALL)/bin/pytest -q -n auto --dist worksteal -rfEs

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/.test
	for page in op_table reference walkthrough; do $(BIN)/python -m scripts.write_$$page; done

clean:
	rm -rf $(VENV) $(ALL) $(OLD) build dist quantkit.egg-info quantkit-demo

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.core: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e .
	touch $@

$(VENV)/.test $(VENV)/.lint: $(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q -e ".[$*]"
	touch $@

$(ALL)/.done: pyproject.toml
	$(PYTHON) -m venv $(ALL)
	$(ALL)/bin/python -m pip install -q -e ".[$$(echo $(filter-out $(LEFT_OUT),$(DECLARED)) | tr ' ' ,)]"
	touch $@

$(OLD)/.done:
	$(OLD_PYTHON) -m venv $(OLD)
	$(OLD)/bin/python -m pip install -q tflite-runtime==2.14.0 "numpy<2"
	touch $@
