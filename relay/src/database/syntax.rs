//! The two forms of a connection string. No error quotes one, since a slip can put a password anywhere in it.

use anyhow::{Context, Result, ensure};
use percent_encoding::percent_decode_str;

pub type Pairs = Vec<(String, String)>;

pub const ENCODING_HINT: &str = "in a URL, write '@' as %40, '/' as %2F and '%' as %25";

/// Of two pairs with one keyword, the later wins.
pub fn parse(text: &str) -> Result<Pairs> {
    let text = text.trim_ascii_start().trim_end_matches(['\r', '\n']);
    if let Some(url) = text.strip_prefix("postgresql://").or(text.strip_prefix("postgres://")) {
        return parse_url(url.trim_ascii_end());
    }
    let first_word = text.split('=').next().unwrap_or_default();
    ensure!(!first_word.contains([':', '@']), "a URL must begin with postgresql:// or postgres://");
    match text {
        "" => Ok(Pairs::new()),
        name if !name.contains('=') => Ok(vec![("dbname".into(), name.into())]),
        _ => parse_keywords(text),
    }
}

fn parse_keywords(mut rest: &str) -> Result<Pairs> {
    let mut pairs = Pairs::new();
    while !rest.is_empty() {
        let (keyword, after) = rest
            .split_once('=')
            .filter(|(keyword, _)| !keyword.trim_ascii_end().contains(' '))
            .context("a word has no '='; put a value with spaces in single quotes")?;
        let (value, after) = take_value(after.trim_ascii_start())?;
        pairs.push((keyword.trim_ascii_end().into(), value));
        rest = after.trim_ascii_start();
    }
    Ok(pairs)
}

fn take_value(text: &str) -> Result<(String, &str)> {
    let is_quoted = text.starts_with('\'');
    let (mut value, mut characters) = (String::new(), text[usize::from(is_quoted)..].chars());
    while let Some(character) = characters.next() {
        match character {
            '\\' => value.extend(characters.next()),
            '\'' if is_quoted => return Ok((value, characters.as_str())),
            _ if !is_quoted && character.is_ascii_whitespace() => break,
            _ => value.push(character),
        }
    }
    ensure!(!is_quoted, "a quoted value has no end");
    Ok((value, characters.as_str()))
}

fn parse_url(url: &str) -> Result<Pairs> {
    let (credentials, rest) = url.split_once('@').filter(|(before, _)| !before.contains('/')).unwrap_or(("", url));
    let (user, password) = split(credentials, ':');
    let (location, query) = split(rest, '?');
    // What precedes it is most likely a piece of the password, which would be logged as a host's name.
    ensure!(!location.contains('@'), "there is a stray '@'; {ENCODING_HINT}");
    let (addresses, name) = split(location, '/');
    let (hosts, ports): (Vec<_>, Vec<_>) = addresses.split(',').map(split_address).collect::<Result<_>>()?;
    let (hosts, ports) = (hosts.join(","), ports.join(","));

    let parts = [("user", user), ("password", password), ("host", &hosts), ("port", &ports), ("dbname", name)];
    let mut pairs: Vec<_> = parts.into_iter().filter(|(_, value)| !value.is_empty()).collect();
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        pairs.push(match parameter {
            // JDBC's spelling.
            "ssl=true" => ("sslmode", "require"),
            _ => parameter.split_once('=').context("a parameter has no '='")?,
        });
    }
    pairs.into_iter().map(|(keyword, value)| Ok((decode(keyword)?, decode(value)?))).collect()
}

fn split(text: &str, separator: char) -> (&str, &str) {
    text.split_once(separator).unwrap_or((text, ""))
}

fn split_address(address: &str) -> Result<(&str, &str)> {
    let Some(bracketed) = address.strip_prefix('[') else { return Ok(split(address, ':')) };
    let (host, port) = bracketed.split_once(']').context("an IPv6 address has no ']'")?;
    Ok((host, port.strip_prefix(':').unwrap_or(port)))
}

fn decode(text: &str) -> Result<String> {
    let is_escape = |rest: &str| rest.bytes().take(2).filter(u8::is_ascii_hexdigit).count() == 2;
    ensure!(text.split('%').skip(1).all(is_escape), "there is a stray '%'; {ENCODING_HINT}");
    Ok(percent_decode_str(text).decode_utf8().context("an escape is not UTF-8")?.into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parsed(text: &str) -> String {
        parse(text).unwrap().iter().map(|(keyword, value)| format!("{keyword}<{value}>")).collect()
    }

    #[test]
    fn urls_give_their_parts() {
        assert_eq!(parsed("postgres://"), "");
        assert_eq!(parsed("postgresql://a:p%40:?#@h:1/d%2F\n"), "user<a>password<p@:?#>host<h>port<1>dbname<d/>");
        assert_eq!(parsed("postgres://[::1]:1,b,c:3"), "host<::1,b,c>port<1,,3>");
        assert_eq!(parsed("postgres://%2Frun/d?ssl=true&user=a@b+c"), "host</run>dbname<d>sslmode<require>user<a@b+c>");
    }

    #[test]
    fn keywords_take_spaces_quotes_and_escapes() {
        assert_eq!(parsed(r" a = 1  b='x \' y\\' c=''d=é\ f=g e="), r"a<1>b<x ' y\>c<>d<é f=g>e<>");
        assert_eq!(parsed("shop"), "dbname<shop>");
    }
}
