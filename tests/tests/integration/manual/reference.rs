//! Nothing that users can call or set is missing from the manual. The metrics are checked in `operate::prometheus`.

use std::fs;

use outbox_tests::environment::in_checkout;
use outbox_tests::{Postgres, outbox, run};

use super::pages;

/// The names that the text lacks as whole words.
fn missing<'a>(text: &str, names: &'a [String]) -> Vec<&'a String> {
    assert!(names.len() > 5, "only {names:?} were found");
    let is_in_word = |character: char| character.is_alphanumeric() || "_-".contains(character);
    let has = |name: &str| text.match_indices(name).any(|(at, _)| !text[at + name.len()..].starts_with(is_in_word));
    names.iter().filter(|name| !has(name)).collect()
}

fn page(path: &str) -> String {
    fs::read_to_string(in_checkout(path)).unwrap()
}

fn whole_manual() -> String {
    pages().into_iter().map(|(_, text)| text).collect()
}

#[tokio::test]
async fn every_function_argument_view_and_setting_is_there() {
    let postgres = Postgres::start().await;
    let db = postgres.db();
    db.run("CREATE EXTENSION outbox").await;
    let functions = "FROM pg_proc WHERE pronamespace = 'outbox'::regnamespace AND proname !~ '^(_|anytext)'";
    let names = db
        .column(&format!(
            "SELECT '`' || proname {functions}
             UNION SELECT 'outbox.' || viewname FROM pg_views WHERE schemaname = 'outbox' AND viewname !~ '^_'
             UNION SELECT name FROM pg_settings WHERE name LIKE 'outbox.%'"
        ))
        .await;
    assert_eq!(missing(&page("docs/sql.md"), &names), [""; 0], "docs/sql.md lacks these");
    // import-debezium writes the calls of the functions that are left out.
    let arguments =
        db.column(&format!("SELECT DISTINCT unnest(proargnames) {functions} AND proname !~ '^debezium'")).await;
    assert_eq!(missing(&whole_manual(), &arguments), [""; 0], "the manual lacks these arguments");
}

#[tokio::test]
async fn every_command_and_flag_is_there() {
    let (mut unread, mut commands, mut flags) = (vec![String::new()], Vec::new(), Vec::new());
    while let Some(command) = unread.pop() {
        let help = run(outbox(&command.split_whitespace().chain(["-h"]).collect::<Vec<_>>())).await.success();
        let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
        let subcommands = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
        unread.extend(subcommands.filter(|name| !["", "help"].contains(name)).map(|name| format!("{command} {name}")));
        let words = help.lines().flat_map(|line| line.split_whitespace().take(2));
        flags.extend(
            words.filter(|word| word.starts_with("--")).map(|word| word.trim_end_matches([',', ';', '.']).to_owned()),
        );
        commands.push(format!("outbox{command}"));
    }
    flags.sort();
    flags.dedup();
    assert_eq!(missing(&page("docs/cli.md"), &commands), [""; 0], "docs/cli.md lacks these");
    assert_eq!(missing(&whole_manual(), &flags), [""; 0], "the manual lacks these");
}

#[test]
fn every_page_is_listed_and_every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let kept = heading.trim_start_matches(['#', ' ']).chars().filter(|c| c.is_alphanumeric() || " _-".contains(*c));
        kept.collect::<String>().to_lowercase().replace(' ', "-")
    };
    for (path, text) in pages() {
        assert!(path == "README.md" || page("README.md").contains(&format!("]({path})")), "the README lacks {path}");
        let prose: String = text.split("```").step_by(2).collect();
        for link in
            prose.split("](").skip(1).filter_map(|rest| rest.split(')').next()).filter(|link| !link.contains("://"))
        {
            let (file, fragment) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { in_checkout(&path) } else { in_checkout(&path).with_file_name(file) };
            assert!(target.exists(), "{path} links to {link}");
            let has_heading = |text: String| text.lines().any(|line| line.starts_with('#') && anchor(line) == fragment);
            assert!(fragment.is_empty() || has_heading(fs::read_to_string(target).unwrap()), "{path} links to {link}");
        }
    }
}
