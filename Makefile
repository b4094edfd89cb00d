PYTHON ?= python3
BIN := .venv/bin
PACKAGES := cli engine router tools
# Only the command line may name a cluster, and no variable that happens to be set.
CONTEXT :=
# tests/conftest.py puts the files in order.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

.PHONY: run test test-router test-vllm test-kubernetes lint

run: .venv/installed
	$(BIN)/limpet up $(ARGS)

# The tests start hundreds of `limpet` processes. Under PYTHONDONTWRITEBYTECODE, which many
# containers set, each would compile the source again.
test: lint
	$(BIN)/python -m compileall -q $(PACKAGES)
	$(PYTEST) $(ARGS)

test-router: .venv/router-installed
	$(PYTEST) tests/router $(ARGS)

# Against the `vllm` on PATH. In one process, so that no more than two engines run at a time.
test-vllm: .venv/installed
	$(BIN)/pytest tests/vllm $(ARGS)

# In a new namespace of the cluster that kubectl points at, which CONTEXT must name.
test-kubernetes: .venv/router-installed
	TEST_CONTEXT='$(CONTEXT)' TEST_ROUTER_IMAGE='$(ROUTER_IMAGE)' TEST_ENGINE_IMAGE='$(ENGINE_IMAGE)' \
	TEST_MODEL_PATH='$(MODEL_PATH)' $(BIN)/pytest tests/kubernetes -v -rP $(ARGS)

# deptry runs twice because only the tests may import a development dependency (DEP004).
lint: .venv/installed $(PACKAGES:%=.typing/limpet/%)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd .typing && ../$(BIN)/lint-imports --no-logo --no-cache ../pyproject.toml
	$(BIN)/deptry $(PACKAGES)
	$(BIN)/deptry tests --exclude .venv --ignore DEP002,DEP004

.typing/limpet/%:
	@mkdir -p $(@D) && ln -s ../../$* $@

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[engine,dev]'
	touch $@ .venv/router-installed

.venv/router-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[test]'
	touch $@
