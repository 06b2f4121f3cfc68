# make demo        places a few orders on a private stack and prints them as read back from Kafka
# make dev         leaves that stack up and prints how to connect
# make shop        runs the example of three services and a saga, under faults; ORDERS=2000
# make test        every test, on real PostgreSQL and Kafka; T='emit:: workers::' picks some, PG=18 a major
# make test-full   the same at full size, with the slow tests, and on the other majors
# make chaos       random faults under load for 20 minutes, from a printed seed; ARGS=--help lists the options
# make fuzz        fuzzes the batch and cursor parsers for FUZZ_SECONDS each; needs cargo-fuzz
# make bench       the benchmarks beside Debezium; ARGS=--help lists the options
# make lint        rustfmt, clippy and shellcheck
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
.PHONY: help demo dev shop test test-extension test-sdk test-languages test-full chaos fuzz bench run-bench lint install stack tools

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
	shellcheck -x .ci/run guest-sdk/wasm-cargo $(shell find scripts -maxdepth 1 -type f)
	cargo fmt --all --check
	cargo clippy --all-targets --features outbox-relay/failpoints -- -D warnings
	$(call cargo_extension,$(PG)) clippy --all-targets -- -D warnings
	cd guest-sdk && cargo fmt --all --check && cargo clippy --locked --all-targets -- -D warnings

install: tools
	scripts/build-extension "$(PG_CONFIG)" build --release --locked
	cargo build --release --locked -p outbox-relay
	$(SUDO) scripts/install-extension "$$(command -v "$(PG_CONFIG)")" target/release/liboutbox.so
	$(SUDO) scripts/install-relay target/release/outbox "$(PREFIX)"
	@echo "Installed. Set shared_preload_libraries = 'outbox' and wal_level = logical, then restart PostgreSQL."

# Everything that the harness starts.
stack: tools postgres-$(PG) target/modules/.built
	@scripts/need-jars kafka
	cargo build $(cargo_flags) $(if $(filter dev,$(PROFILE)),--all-targets)

tools:
	@scripts/need-build-tools

postgres-%: $(out)/outbox-pg%.so
	@scripts/stage-postgres $* $(PROFILE) $<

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
