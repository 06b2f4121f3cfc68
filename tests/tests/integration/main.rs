//! Every test that needs a server, in one binary so that they share one broker. Run them with `make test`.

mod adopt;
mod capture;
mod checker;
mod dead_letters;
mod debezium;
mod delivery;
mod drivers;
mod emit;
mod faults;
mod harness;
mod inbox;
mod main_job;
mod manual;
mod modules;
mod operate;
mod routing;
mod saga_properties;
mod sagas;
mod secure;
mod shop;
mod topics;
mod upgrades;
mod workers;
