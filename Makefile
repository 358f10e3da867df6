# `make` alone lists the targets. docs/testing.md says what each test target needs and covers.

# `make up COMPOSE=docker-compose` picks the old Compose where both are installed.
COMPOSE ?= $(shell docker compose version >/dev/null 2>&1 && echo docker compose || echo docker-compose)
# `make demo FEATURES=tls` builds with TLS and SCRAM; so do the other targets that run cargo.
export FEATURES ?=
# `make test-compose COMPOSE_TESTS=test_compose.StackTest` runs a part of them.
COMPOSE_TESTS ?= test_compose
# `make tour CHROMIUM=google-chrome` takes the picture with another browser.
CHROMIUM ?= chromium

PROFILES := --profile rebalance --profile offsets --profile retry-topics --profile share --profile lab
VENV := target/venv
WORKSPACE = --locked --workspace --features '$(FEATURES)'
MAVEN := mvn --batch-mode --quiet
FRAMEWORKS := retry-lab/tests/frameworks/pom.xml
SPRING := java -cp java/spring/target/classes:java/spring/target/dependency/* billing.Application
UNITTEST = cd scripts/compose && COMPOSE='$(COMPOSE)' python3 -m unittest --verbose
# An empty broker for one command, on a port that leaves a running demo alone.
WITH_KAFKA := BROKER_PORT=29192 scripts/kafka run

.PHONY: help demo up talk reset lint lint-rust lint-scripts lint-java lint-go lint-js bench bench-relay clients dist tour java-loops
.PHONY: test test-simulations test-lab test-others test-build test-kafka test-tls test-browser test-postgres test-examples test-loops test-deployment test-compose
.PHONY: test-long test-long-rust test-long-java test-msk-iam test-install test-relay-image test-soak

help:
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' Makefile

# Huge pages for the compiler's allocator, which spares it about a tenth of its time.
ifeq ($(shell uname),Linux)
demo: export MALLOC_CONF ?= thp:always,metadata_thp:always
endif
demo: ## Run the stack without Docker, on an embedded broker
	cargo run --locked --package retry-lab --features '$(FEATURES)' -- up

up: ## Run the stack under Docker Compose, on a real Kafka
	$(COMPOSE) up --build --detach

talk: ## The same with faster lessons, for a talk
	$(COMPOSE) -f docker-compose.yml -f docker-compose.talk.yml up --build --detach

reset: ## Remove the stack's containers, topics, offsets and history
	$(COMPOSE) $(PROFILES) down --volumes --remove-orphans

lint: lint-rust lint-scripts lint-java lint-go lint-js ## Check the Rust, shell, Python, Java, Go and JavaScript sources

lint-rust:
	cargo fmt --all --check
	cargo clippy $(WORKSPACE) --all-targets -- -D warnings
	RUSTDOCFLAGS='-D warnings' cargo doc $(WORKSPACE) --features kafka-retry/testing --no-deps --lib

lint-scripts: $(VENV)/installed
	! git ls-files --eol | grep -vE 'eol=lf|attr/-text' # a CRLF checkout would change these
	git grep -lE '^#!/usr/bin/env bash' -- ':!*.md' ':!*.rs' | xargs shellcheck
	python3 scripts/check_links.py
	$(VENV)/bin/ruff format --config scripts/ruff.toml --check
	$(VENV)/bin/ruff check --config scripts/ruff.toml
	$(VENV)/bin/mypy --config-file scripts/mypy.ini

lint-java:
	$(MAVEN) --file $(FRAMEWORKS) spotless:check compile
	$(MAVEN) --file examples/java/pom.xml spotless:check compile
	$(MAVEN) --file bench/peers/pom.xml spotless:check compile

lint-go:
	unformatted=$$(gofmt -d bench/franz-go bench/relay examples/go) && echo "$$unformatted" && test -z "$$unformatted"
	go vet -C bench/franz-go ./...
	go vet -C bench/relay ./...
	go vet -C examples/go ./...

lint-js:
	cd examples/javascript && npm ci --silent --no-audit --ignore-scripts && npm run --silent lint

# Most tests wait, so more of them fit than there are cores.
test: export RUST_TEST_THREADS ?= 12
test: test-build ## Test on the embedded broker; needs only Rust and a C toolchain
	$(MAKE) --jobs 3 --no-print-directory test-simulations test-lab test-others

# They have a clock of their own, so they can do with the processor time that the others leave.
test-simulations:
	nice -n 19 cargo test $(WORKSPACE) --lib --quiet simulation::

# The tests of `retry-lab` take longest, so the other programs' run beside them.
test-lab:
	cargo test $(WORKSPACE) --test 'l*'

test-others:
	cargo test $(WORKSPACE) --lib --bins --test '[!l]*' --quiet -- --skip simulation::
	cargo test $(WORKSPACE) --doc --quiet

test-build:
	cargo test $(WORKSPACE) --tests --bins --no-run

test-kafka: ## Test on a real Kafka; needs Java and Maven
	$(WITH_KAFKA) sh -ec "cargo test $(WORKSPACE) --test kafka; \
	  cargo test $(WORKSPACE) --tests -- --include-ignored either_broker real_kafka --skip long_"

test-tls: ## Test over SASL_SSL
	FEATURES=tls scripts/test-ignored tls_

test-browser: ## Test the page in headless Chromium; needs chromedriver
	scripts/test-ignored browser_

test-postgres: ## Test `retry-lab check --proxy` on a real PostgreSQL
	scripts/test-ignored postgres_

test-examples: $(VENV)/installed ## Put both Python examples through `retry-lab check`
	scripts/test-example evictions '../$(VENV)/bin/python python/careful.py' '../$(VENV)/bin/python python/defaults.py' \
	  --poll-interval 10s --env 'SESSION_TIMEOUT_MS={session_timeout_ms}'
	scripts/test-ignored python_

test-loops: $(VENV)/installed java-loops ## Play the tour's Python and Java loops through their scenarios
	scripts/test-ignored tour_loops_ --test-threads 1

java-loops:
	$(MAVEN) --file examples/java/pom.xml --projects client compile dependency:copy-dependencies

test-deployment: $(VENV)/installed ## Test the relay's alert rules and manifest; needs promtool
	promtool test rules examples/relay/alerts.test.yaml
	$(VENV)/bin/kubernetes-validate --strict examples/relay/kubernetes.yaml

test-compose: ## Test the Compose stack and its recipes; needs Docker
	$(UNITTEST) $(COMPOSE_TESTS)

test-long: test-long-rust test-long-java test-msk-iam test-install test-relay-image test-soak ## Everything that is too long for CI

test-long-rust:
	$(WITH_KAFKA) scripts/test-ignored long_ --test-threads 1

test-long-java:
	$(MAVEN) --file examples/java/pom.xml compile dependency:copy-dependencies
	$(WITH_KAFKA) scripts/test-example lost '$(SPRING) --spring.profiles.active=careful' '$(SPRING)' --trial steady,flaky,poison,sigterm
	$(MAVEN) --file $(FRAMEWORKS) compile dependency:copy-dependencies
	$(WITH_KAFKA) scripts/test-ignored java_

test-msk-iam:
	cargo test --locked --workspace --features msk-iam --test msk_iam

test-install: dist
	scripts/test-install

test-relay-image:
	$(UNITTEST) test_relay_image

test-soak:
	$(UNITTEST) test_soak

bench: ## Measure kafka-retry against its peers, on a real Kafka
	cargo run --locked --release --package bench

bench-relay: dist ## Measure the relay against a direct load, on a real Kafka
	$(WITH_KAFKA) go run -C bench/relay .

clients: test-build $(VENV)/installed ## Remake the clients' table in docs/check-reference.md, on a real Kafka
	$(MAVEN) --file examples/java/pom.xml compile dependency:copy-dependencies
	npm ci --silent --no-audit --ignore-scripts --prefix examples/javascript
	examples/go/build
	$(WITH_KAFKA) $(VENV)/bin/python scripts/clients/table.py

tour: test-build java-loops ## Record tour/index.html on a real Kafka, and its picture; needs Java, Maven and Chromium
	target/debug/retry-lab tour tour/index.html --broker kafka-java
	$(CHROMIUM) --headless --no-sandbox --hide-scrollbars --window-size=1280,800 \
	  --screenshot=tour/tour.png 'file://$(CURDIR)/tour/index.html#no-retry-loses/lost'

dist: ## Build retry-lab's archive in target/dist, optimised and with TLS
	scripts/dist

$(VENV)/installed: scripts/requirements.txt examples/python/requirements.txt
	python3 -m venv $(VENV)
	$(VENV)/bin/pip install --quiet --disable-pip-version-check $(addprefix --requirement ,$^)
	touch $@
