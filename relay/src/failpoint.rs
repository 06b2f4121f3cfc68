//! The steps at which tests can stop a relay built with the feature `failpoints`.

#[derive(Clone, Copy, Debug)]
pub enum Step {
    AfterFetch,
    AfterSend,
    AfterPark,
    BeforeCommit,
    AfterCommit,
    BeforeAcknowledge,
    BeforeFence,
    AfterMarkRound,
    BeforeFinishRound,
}

/// With `FAILPOINTS=AfterCommit=return` the process ends here with no clean-up, as if killed.
#[cfg_attr(not(feature = "failpoints"), allow(unused_variables))]
pub fn pass(step: Step) {
    fail::fail_point!(&format!("{step:?}"), |_| {
        eprintln!("aborting at the failpoint {step:?}");
        std::process::abort()
    });
}
