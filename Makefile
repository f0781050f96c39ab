PYTHON ?= python3
BIN := .venv/bin
CAMUS ?= ../shared/camus
CLIPS ?= ../shared/loops/clips

QUICK := tests/io tests/shape tests/cli/test_commands.py tests/report tests/core/test_cine.py tests/motion/test_warping.py

.PHONY: demo test lowest newest lint docs bench accuracy model beat-model

demo: .venv/installed
	$(BIN)/echotorch demo -o out/demo

test: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

# The demo and the quick tests, with every library at the lower bound of pyproject.toml, or at its newest.
# Without a card, TORCH=<requirement or wheel> saves downloading a CUDA build.
lowest newest:
	$(PYTHON) -m venv --clear .venv-$@
	grep -oE '"[a-z0-9-]+(\[[a-z]+\])?>=[0-9.]+' pyproject.toml | sed -E 's/"|\[.*\]//g; s/>=/==/' \
		| grep -v '^hatchling$(if $(TORCH),\|^torch=)' > .venv-$@/lowest.txt
	.venv-$@/bin/pip install --quiet $(TORCH) $(if $(filter lowest,$@),--constraint .venv-$@/lowest.txt) --editable '.[dev]'
	.venv-$@/bin/echotorch demo -o out/$@
	.venv-$@/bin/pytest --quiet $(QUICK)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The manual as a site, at out/site/index.html. A broken link or docstring fails it. Its search box
# needs a server, such as `mkdocs serve`.
docs: .venv/installed
	NO_MKDOCS_2_WARNING=1 $(BIN)/mkdocs build

bench: .venv/installed .venv-menpofit/installed
	$(BIN)/pip install --quiet --constraint constraints.txt monai
	$(BIN)/pytest benchmarks --benchmark-quiet

accuracy: .venv/installed
	$(BIN)/python -m benchmarks.segmentation.camus $(CAMUS)/validation --plot docs/images/bland-altman.png
	$(BIN)/python -m benchmarks.segmentation.fine_tuning $(CAMUS)/training $(CAMUS)/validation
	$(BIN)/python -m benchmarks.segmentation.simulated

model: .venv/installed
	$(BIN)/echotorch train $(CAMUS)/training --licence echotorch/models/LICENCE.txt -o echotorch/models/camus.safetensors \
		$(foreach clip,apical-off-axis plax sax-1 sax-2,--wrong-view $(CLIPS)/$(clip).mp4) \
		$(foreach clip,lung-1 lung-2 vena-cava,--no-heart $(CLIPS)/$(clip).mp4)

beat-model: .venv/installed
	OMP_NUM_THREADS=1 $(BIN)/python -m echotorch.training.beats echotorch/models/beats.safetensors

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

# menpofit needs older NumPy and SciPy than echotorch does.
.venv-menpofit/installed:
	$(PYTHON) -m venv .venv-menpofit
	.venv-menpofit/bin/pip install --quiet menpofit==0.7.1 'numpy<2' 'scipy<1.14' 'opencv-python-headless<4.11'
	touch $@
