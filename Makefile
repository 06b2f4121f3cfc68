# make demo        places a few orders on a private stack and prints them as read back from Kafka
# make dev         leaves that stack up and prints how to connect
# make shop        runs the example of three services and a saga, under faults; ORDERS=2000
# make test        every test, on real PostgreSQL and Kafka; T='emit:: workers::' picks some, PG=18 a major
# make test-full   the same at full size, with the slow tests, and on the other majors
# make chaos       random faults under load for 20 minutes, from a printed seed; ARGS=--help lists the options
# make fuzz        fuzzes the batch and cursor parsers for FUZZ_SECONDS each; needs cargo-fuzz
# make bench       the benchmarks beside Debezium; ARGS=--help lists the options
# make lint        rustfmt, clippy and shellcheck
# make package     a .deb of the relay, and one of the extension for each of MAJORS, in target/packages
# make install     PG_CONFIG=... PREFIX=... [SUDO=sudo]

PG ?= 15
MAJORS := 15 16 17 18
PG_CONFIG ?= pg_config
PREFIX ?= /usr/local
PROFILE ?= dev
BENCH_PROFILE ?= release
FUZZ_SECONDS ?= 60

out := target/$(if $(filter dev,$(PROFILE)),debug,$(PROFILE))
cargo_flags := --profile $(PROFILE) $(if $(filter dev,$(PROFILE)),--features outbox-relay/failpoints)
cargo_extension = scripts/build-extension "$$(scripts/need-postgres $(1))"
install_extension = scripts/install-extension $(1) "$$("$(2)" --pkglibdir)" "$$("$(2)" --sharedir)"
files_in = $(shell find $(1) -name target -prune -o -type f -print)

export CARGO_TARGET_DIR := $(CURDIR)/target
export HARNESS_PG := $(PG)
export HARNESS_PROFILE := $(PROFILE)
export HARNESS_TARGET := $(CURDIR)/target
# The tests mostly wait, so more of them than cores can run at once.
export RUST_TEST_THREADS ?= 4

MAKEFLAGS += --no-print-directory
.NOTPARALLEL:
.SECONDARY:
.PHONY: help demo dev shop test test-extension test-sdk test-languages test-full chaos fuzz bench run-bench lint audit install package run-package test-packages test-cargo-installs stack tools

help:
	@sed -n '/^$$/q; s/^# //p' Makefile

demo dev: stack
	@$(out)/outbox-stack $@

shop: stack
	@$(out)/outbox-shop $(ORDERS)

test: stack $(if $(T),,test-extension test-sdk)
	@scripts/need-prometheus
	cargo test $(cargo_flags) --no-fail-fast $(if $(T),--all-targets) -- $(T) $(if $(HARNESS_FULL),--include-ignored)

# The extension's unit tests, which need no server.
test-extension: tools
	$(call cargo_extension,$(PG)) test --profile $(PROFILE) -- $(T)

# The unit tests of the guest SDK and the example modules, which run natively.
test-sdk: tools
	cd guest-sdk && cargo test --target-dir ../target/guest --locked -- $(T)

# The JavaScript and Python modules, which need npm and Python.
test-languages: stack target/modules/.languages
	cargo test $(cargo_flags) --all-targets -- modules::languages:: --ignored

test-full: $(addprefix postgres-,$(MAJORS)) target/modules/.languages
	@scripts/need-jars debezium
	scripts/build-drivers
	HARNESS_FULL=1 $(MAKE) test
	for major in $(filter-out $(PG),$(MAJORS)); do $(MAKE) test PG=$$major || exit; done
	$(MAKE) test-packages test-cargo-installs audit

chaos: stack
	@$(out)/outbox-chaos $(ARGS)

fuzz:
	cd fuzz && for parser in batch cursor; do mkdir -p corpus/$$parser && \
		cargo fuzz run --sanitizer none $$parser corpus/$$parser seeds/$$parser -- -max_total_time=$(FUZZ_SECONDS) || exit; done

bench:
	@$(MAKE) run-bench PROFILE=$(BENCH_PROFILE)

run-bench: stack
	@scripts/need-jars debezium
	@$(out)/outbox-benches $(ARGS)

lint: tools
	@bash -c 'source scripts/common.sh; has shellcheck || need_packages shellcheck'
	shellcheck -x .ci/run guest-sdk/wasm-cargo packaging/postinst packaging/prerm $(shell find scripts -maxdepth 1 -type f)
	cargo fmt --all --check
	scripts/lint-drivers
	cargo clippy --all-targets --features outbox-relay/failpoints -- -D warnings
	$(call cargo_extension,$(PG)) clippy --all-targets -- -D warnings
	cd guest-sdk && cargo fmt --all --check && cargo clippy --locked --all-targets -- -D warnings

install: tools
	scripts/build-extension "$(PG_CONFIG)" build --release --locked
	cargo build --release --locked --bin outbox
	$(SUDO) $(call install_extension,target/release/liboutbox.so,$(PG_CONFIG))
	$(SUDO) scripts/install-relay target/release/outbox "$(PREFIX)"
	@echo "Installed. Set shared_preload_libraries = 'outbox' and wal_level = logical, then restart PostgreSQL."

package:
	@$(MAKE) run-package PROFILE=release

run-package: $(foreach major,$(MAJORS),$(out)/outbox-pg$(major).so)
	cargo build --release --locked --bin outbox
	scripts/build-package relay $(out)/outbox
	for major in $(MAJORS); do scripts/build-package $$major $(out)/outbox-pg$$major.so || exit; done

# The main job, from the packages' files and from what cargo installs.
main_job_from = HARNESS_PROFILE=$(1) HARNESS_PG=$(2) cargo test $(cargo_flags) --all-targets -- main_job::

test-packages: package stack
	for major in $(MAJORS); do scripts/unpack-packages $$major && $(call main_job_from,package,$$major) || exit; done

test-cargo-installs: stack
	scripts/test-cargo-installs $(PG)
	$(call main_job_from,cargo,$(PG))

audit: package
	scripts/audit

# Everything that the harness starts.
stack: tools postgres-$(PG) target/modules/.built
	@scripts/need-jars kafka
	@scripts/need-jars kafka-4.1
	cargo build $(cargo_flags) $(if $(filter dev,$(PROFILE)),--all-targets)

tools:
	@scripts/need-build-tools

postgres-%: $(out)/outbox-pg%.so
	@pg_config=$$(scripts/stage-postgres $* $(PROFILE)) && $(call install_extension,$<,$$pg_config)

# Cargo gives every major's library the same name, so each is kept under its own.
$(out)/outbox-pg%.so: $(call files_in,extension guest-sdk/wit) Cargo.toml Cargo.lock | tools
	$(call cargo_extension,$*) build --profile $(PROFILE)
	@cp $(out)/liboutbox.so $@

target/modules/.built: $(call files_in,guest-sdk) scripts/build-modules | tools
	scripts/build-modules
	@touch $@

target/modules/.languages: $(call files_in,guest-sdk) scripts/build-language-modules
	scripts/build-language-modules
	@touch $@
