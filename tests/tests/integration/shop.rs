//! The shop example, which audits itself.

use std::process::Command;

use outbox_tests::{run, scale};

#[tokio::test]
async fn the_shops_books_add_up_through_kills_silence_and_replays() {
    let mut shop = Command::new(env!("CARGO_BIN_EXE_outbox-shop"));
    shop.arg(scale("300", "2000"));
    let report = run(shop).await.success();
    print!("{report}");
    assert!(report.ends_with("stock and money add up.\n"));
}
