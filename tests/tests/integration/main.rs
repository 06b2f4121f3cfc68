//! Every test that needs a server, in one binary so that they share one broker. Run them with `make test`.

mod checker;
mod harness;
mod main_job;
