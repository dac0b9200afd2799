# `make NAME ARGS=...` is `python -m tasks NAME ...`. `make help` lists the names.
PYTHON ?= python3

.PHONY: always
Makefile always: ;

%: always
	@$(PYTHON) -m tasks $@ $(ARGS)

.DEFAULT_GOAL := demo
