//! libpq's service file and password file.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};

use super::parameters::variable;
use super::syntax::Pairs;
use crate::text_file::read_text;

pub fn in_home(name: &str) -> Option<PathBuf> {
    std::env::home_dir().map(|home| home.join(name)).filter(|path| path.exists())
}

/// The lines of a section, from the user's file or else the system's.
pub fn service(name: &str) -> Result<Pairs> {
    let own = variable("PGSERVICEFILE").map(PathBuf::from).or_else(|| in_home(".pg_service.conf"));
    let system =
        Path::new(&variable("PGSYSCONFDIR").unwrap_or("/etc/postgresql-common".into())).join("pg_service.conf");
    let heading = format!("[{name}]");
    for path in own.into_iter().chain(system.exists().then_some(system)) {
        let text = read_text(&path)?;
        let mut lines = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !is_blank(line));
        if lines.any(|(line, _)| line.starts_with(&heading)) {
            let pair = |(line, number): (&str, usize)| {
                let (keyword, value) =
                    line.split_once('=').with_context(|| format!("line {number} of {} has no '='", path.display()))?;
                Ok((keyword.trim_end().into(), value.into()))
            };
            return lines.take_while(|(line, _)| !line.starts_with('[')).map(pair).collect();
        }
    }
    bail!("no service file defines it")
}

/// The password in the first line that matches a host, a port, a database and a user.
pub fn password(file: &str, wanted: [&str; 4]) -> Option<String> {
    file.lines().filter(|line| !is_blank(line)).find_map(|mut rest| {
        for wanted in wanted {
            let (field, after) = take_field(rest);
            rest = after.filter(|_| rest.starts_with("*:") || field == wanted)?;
        }
        Some(take_field(rest).0)
    })
}

fn is_blank(line: &str) -> bool {
    line.is_empty() || line.starts_with('#')
}

/// A field, and what follows its colon.
fn take_field(text: &str) -> (String, Option<&str>) {
    let (mut field, mut characters) = (String::new(), text.chars());
    while let Some(character) = characters.next() {
        match character {
            ':' => return (field, Some(characters.as_str())),
            '\\' => field.push(characters.next().unwrap_or('\\')),
            _ => field.push(character),
        }
    }
    (field, None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_matching_line_gives_the_password() {
        let file =
            "#h:*:*:*:comment\r\nh:1:d:u\r\n\\*:1:d:u:star\r\n\\:\\:1:*:*:u:a\\:b\\\\\r\n*:1:d:*:any\r\nh:1:d:u:late";
        assert_eq!(password(file, ["::1", "2", "d", "u"]).as_deref(), Some("a:b\\"));
        assert_eq!(password(file, ["h", "1", "d", "u"]).as_deref(), Some("any"));
        assert_eq!(password(file, ["#h", "2", "d", "u"]), None);
    }
}
