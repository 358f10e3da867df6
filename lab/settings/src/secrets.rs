//! What a log or an error may show of a value.

const HIDDEN: &str = "***";

/// Whether a variable of this name holds a secret.
pub fn is_secret(name: &str) -> bool {
    const MARKS: &str =
        "PASSWORD PASSPHRASE SECRET PEM JAAS TOKEN USERNAME OAUTHBEARER SSL_KEY SERVICE_HEADER";
    MARKS.split(' ').any(|mark| name.contains(mark))
}

/// A variable's value as a log may show it.
pub fn without_secret(name: &str, value: &str) -> String {
    let is_address = ["_URL", "BOOTSTRAP_SERVER", "BROKER_LIST"];
    if is_secret(name) || value.contains("PRIVATE KEY") {
        HIDDEN.to_owned()
    } else if value.contains("://") || is_address.iter().any(|mark| name.contains(mark)) {
        address_without_secret(value)
    } else {
        value.to_owned()
    }
}

/// For a line that could not be understood, and so may be a secret's name misspelt, and its value.
pub fn line_without_secret(line: &str) -> String {
    const MARKS: &str = "pas pwd secret token sasl ssl auth pem _key -key .key";
    let lower = line.to_ascii_lowercase();
    let mark = MARKS.split(' ').filter_map(|mark| lower.find(mark)).min();
    let is_separator = |it: char| it.is_whitespace() || "=:".contains(it);
    let name_end = mark.and_then(|at| Some(at + line[at..].find(is_separator)?));
    let shown = match name_end {
        Some(end) => format!("{}={HIDDEN}", &line[..end]),
        None => line.to_owned(),
    };
    without_secret("", &shown)
}

/// An address can carry secrets before its host, in place of its port, and anywhere after those.
fn address_without_secret(value: &str) -> String {
    let (scheme, rest) = value.split_at(scheme_end(value));
    let (user, rest) = match rest.rsplit_once('@') {
        // The @ may be in a password, a path or a query, so either side of it may be secret.
        Some((before, _)) if tail_start(before).is_some() => return format!("{scheme}{HIDDEN}"),
        Some((_, host)) => ("***@", host),
        None => ("", rest),
    };
    let has_no_port = |&at: &usize| {
        let is_in_ipv6 = rest[..at].rfind('[') > rest[..at].rfind(']');
        let is_of_port = |it: char| it.is_ascii_digit() || " \t\r\"'".contains(it);
        let after = rest[at + 1..].trim_start_matches(is_of_port);
        !(is_in_ipv6 || after.is_empty() || after.starts_with([',', '/', '\\', '?', ';', '#']))
    };
    let colon = rest.match_indices(':').map(|(at, _)| at).find(has_no_port);
    let cut = colon.into_iter().chain(tail_start(rest)).min();
    match cut.filter(|&at| at + 1 < rest.len()) {
        Some(at) => format!("{scheme}{user}{}{HIDDEN}", &rest[..=at]),
        None => format!("{scheme}{user}{rest}"),
    }
}

/// Where the hosts end. A list of brokers may have a scheme before each, which is no path.
fn tail_start(hosts: &str) -> Option<usize> {
    let is_in_list = |at: usize| {
        let before = hosts[..at].strip_suffix('/').unwrap_or(&hosts[..at]);
        before.contains(',') && before.ends_with(':')
    };
    // URL parsers take a backslash for a slash.
    let mut marks = hosts.match_indices(['/', '\\', '?', ';', '#', '=']);
    let found = marks.find(|&(at, mark)| mark != "/" || !is_in_list(at));
    found.map(|(at, _)| at)
}

fn scheme_end(address: &str) -> usize {
    let colon = address.find(':');
    (colon.filter(|&at| address[at..].starts_with("://"))).map_or(0, |at| at + 3)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_is_shown_up_to_where_a_secret_could_be() {
        for (address, shown) in [
            ("http://me:pw@host/x?key=pw", "http://***@host/***"),
            ("https://host/hooks/T0/pw", "https://host/***"),
            ("https://host/hooks/a@pw", "https://***"),
            ("https://host:1\\pw", "https://host:1\\***"),
            ("https://host://pw", "https://host:/***"),
            ("https://host?pw", "https://host?***"),
            ("https:/host/pw", "https:/***"),
            ("host/hooks/pw", "host/***"),
            ("http://[::1]:80/pw", "http://[::1]:80/***"),
            ("http://host/x?key=p@w", "http://***"),
            ("http://host:80/x#pw", "http://host:80/***"),
            ("host:1 sasl.password=pw", "host:***"),
            ("host:1,password=pw", "host:1,password=***"),
            ("host:1,password=p@w", "***"),
            ("me:pw%40host:1", "me:***"),
        ] {
            assert_eq!(without_secret("A_URL", address), shown);
        }
        for plain in ["\"SSL://a:1, SSL://b:2\"\r", "http://[::1]:80/", "a"] {
            assert_eq!(without_secret("A_URL", plain), plain);
        }
    }

    #[test]
    fn a_private_key_is_hidden_under_any_name() {
        let pem = "-----BEGIN EC PRIVATE KEY-----\nabc";
        assert_eq!(without_secret("KAFKA_SSL_CA_LOCATION", pem), HIDDEN);
    }

    #[test]
    fn a_line_is_shown_up_to_the_end_of_a_name_that_may_be_a_secrets() {
        for (line, shown) in [
            ("KAFKA_SASL_PASWORD = pw", "KAFKA_SASL_PASWORD=***"),
            ("a = { db_pwd\u{a0}pw }", "a = { db_pwd=***"),
            ("Authorization: Bearer pw", "Authorization=***"),
            ("DB=postgres://me:pw@host", "DB=postgres://***@host"),
            ("LATENCY_MS = 5s", "LATENCY_MS = 5s"),
        ] {
            assert_eq!(line_without_secret(line), shown);
        }
    }
}
