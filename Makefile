PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-docker lint proto bench soak

demo: .venv/demo
	$(BIN)/proxgrid demo --template torch

# Compiled first, because where PYTHONDONTWRITEBYTECODE is set each process would do it again.
test: .venv/ready
	$(BIN)/python -m compileall -q -x /starters/ proto server client cli
	$(BIN)/pytest -n 3 --dist worksteal

test-docker: .venv/ready
	$(BIN)/pytest -m docker tests/test_docker.py

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	for starter in cli/proxgrid/cli/starters/*/; do \
		MYPYPATH=$$starter $(BIN)/mypy $$starter*/*.py || exit; done
	MYPYPATH=examples/paper/app $(BIN)/mypy examples/paper/app/*.py
	MYPYPATH=examples/paper $(BIN)/mypy examples/paper/reproduce.py
	$(BIN)/lint-imports

bench: .venv/ready
	$(BIN)/python benchmarks/rounds.py

soak: .venv/ready
	$(BIN)/python benchmarks/soak.py

# Generated code refuses a protobuf older than its generator, so an old generator is used.
proto: .venv-proto/ready
	.venv-proto/bin/python -m grpc_tools.protoc -Iproto --python_out=proto --mypy_out=quiet:proto \
		--plugin=.venv-proto/bin/protoc-gen-mypy proto/proxgrid/v1/*.proto

.venv/demo: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c requirements.txt -e '.[torch]'
	touch $@

.venv/ready: pyproject.toml requirements.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt -e .
	touch $@

.venv-proto/ready:
	$(PYTHON) -m venv .venv-proto
	.venv-proto/bin/pip install -q grpcio-tools==1.62.3 mypy-protobuf==3.6.0 protobuf==4.25.9
	touch $@
