PYTHON ?= python3
BIN := .venv/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: run test test-router test-vllm lint

run: .venv/installed
	$(BIN)/limpet up $(ARGS)

# The engine's tests get processes of their own. They reserve so much address space for KV memory
# that a later test in the same process may be unable to fork.
test: lint
ifdef ARGS
	$(PYTEST) $(ARGS)
else
	$(PYTEST) --ignore tests/engine
	$(PYTEST) tests/engine
endif

test-router: .venv/router-installed
	$(PYTEST) tests/router $(ARGS)

# Against the `vllm` on PATH. In one process, so that no more than two engines run at a time.
test-vllm: .venv/installed
	$(BIN)/pytest tests/vllm $(ARGS)

# deptry runs twice because only the tests may import a development dependency (DEP004).
lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	cd .typing && ../$(BIN)/lint-imports --no-logo --no-cache ../pyproject.toml
	$(BIN)/deptry bench cli engine router
	$(BIN)/deptry tests --exclude .venv --ignore DEP002,DEP004

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[engine,dev]'
	touch $@ .venv/router-installed

.venv/router-installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --editable '.[test]'
	touch $@
