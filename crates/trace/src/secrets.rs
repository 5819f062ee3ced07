//! Masks credentials in command lines: by an option's name, by a value's shape, and in URLs.
//!
//! A command is scanned as one text with a NUL after each word, so that a title, a script for
//! `sh -c` or a piece of JSON inside one word is treated like the words themselves.

use std::ops::Range;

const MASK: &str = "***";

/// What the last word of a secret's name ends with, as in `--hf-token` and `PGPASSWORD`.
const ENDINGS: &str = "token password passwd passphrase secret secrets credential credentials \
                       apikey authkey accesskey secretkey accountkey privatekey";
/// What that word may also be.
const WORDS: &str = "key keys auth authorization bearer cookie creds hft pass pat pw pwd sas sig \
                     signature";
/// After one of these, a `token` or a `key` is a model's or a data set's.
const OF_DATA: &str = "answer audio bos cache chosen cls column data end eod eos eot first image \
                       input json label last mask max messages metric model next num output pad \
                       per prompt question rejected reward sep sort special start stop target \
                       text unk video";
/// `tokens` is nearly always a count, unless it follows one of these.
const OF_ACCESS: &str = "access api auth bearer hf";
/// An option that starts with one of these takes no value.
const SWITCHES: &str = "disable enable no skip";
/// How issuers start their tokens, and how many letters and digits in a row then tell one from a
/// name such as `hf_transfer`.
#[rustfmt::skip]
const PREFIXES: [(&str, usize); 25] = [
    ("hf_", 16), ("api_org_", 16), ("sk-", 16), ("sk_", 16), ("sk-proj-", 0), ("sk-ant-", 0),
    ("sk-svcacct-", 0), ("ghp_", 16), ("gho_", 16), ("ghu_", 16), ("ghs_", 16), ("github_pat_", 0),
    ("glpat-", 0), ("xoxb-", 0), ("xoxp-", 0), ("AKIA", 16), ("ASIA", 16), ("AIza", 0),
    ("ya29.", 0), ("nvapi-", 0), ("gsk_", 16), ("xai-", 16), ("wandb_v1_", 0), ("dapi", 32),
    ("eyJ", 12),
];
/// No issuer's token is shorter, and few login names are as long.
const TOKEN_BYTES: usize = 16;
/// A URL's credentials end within this, which keeps the scan linear.
const MAX_USER_BYTES: usize = 512;
const QUOTES: [char; 3] = ['"', '\'', '\\'];

/// Masks the words of a command.
pub fn mask_command(command: &mut Vec<String>) {
    let text = command.join("\0");
    let masked = mask(&text);
    if masked != text {
        *command = masked.split('\0').map(String::from).collect();
    }
}

/// `text` with each secret replaced by `***`.
pub fn mask(text: &str) -> String {
    let (mut masked, mut copied, mut at) = (String::with_capacity(text.len()), 0, 0);
    while let Some(start) = text[at..].find(is_of_name).map(|offset| at + offset) {
        at = until(text, start, |c| !is_of_name(c));
        for secret in secrets_at(text, start..at).into_iter().filter(|range| !range.is_empty()) {
            masked += &text[copied..secret.start];
            masked += MASK;
            (copied, at) = (secret.end, at.max(secret.end));
        }
    }
    masked + &text[copied..]
}

fn is_of_name(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.".contains(c)
}

fn is_space(c: char) -> bool {
    c == '\0' || c.is_whitespace()
}

fn until(text: &str, from: usize, stops: impl Fn(char) -> bool) -> usize {
    text[from..].find(stops).map_or(text.len(), |offset| from + offset)
}

fn is_in(list: &str, word: &str) -> bool {
    list.split(' ').any(|listed| listed == word)
}

/// The secrets that the name at `place` is or introduces, in order.
fn secrets_at(text: &str, place: Range<usize>) -> Vec<Range<usize>> {
    let (name, rest) = (&text[place.clone()], &text[place.end..]);
    let next_word = || {
        let start = until(text, place.end, |c| !is_space(c));
        start..until(text, start, |c| is_space(c) || c == ';')
    };
    let one = if has_shape(name) {
        Some(place)
    } else if name == "-----BEGIN" {
        let start = next_word().start;
        Some(start..text[start..].find("-----END").map_or(text.len(), |end| start + end))
    } else if rest.starts_with("://") {
        of_url(text, place.end + 3)
    } else if names_secret(name) {
        return values(text, place);
    } else if name == "login" && rest.starts_with(is_space) {
        // As in `wandb login KEY`.
        let is_key = |key: &Range<usize>| text[key.clone()].bytes().all(|b| b.is_ascii_hexdigit());
        Some(next_word()).filter(|key| key.len() >= 2 * TOKEN_BYTES && is_key(key))
    } else if matches!(name, "-u" | "--user") && rest.starts_with(is_space) {
        let pair = next_word();
        text[pair.clone()].find(':').map(|colon| pair.start + colon + 1..pair.end)
    } else if rest.starts_with(':') {
        // `USER:PASSWORD@HOST` with no scheme. An image's digest looks like that.
        let after = head(&rest[1..], |c| is_space(c) || c == '/');
        let host = after.rfind('@').filter(|&at| !after[at..].starts_with("@sha256"));
        host.map(|at| place.end + 1..place.end + 1 + at)
    } else {
        None
    };
    one.into_iter().collect()
}

fn head(text: &str, stops: impl Fn(char) -> bool) -> &str {
    let text = &text[..text.floor_char_boundary(MAX_USER_BYTES)];
    &text[..until(text, 0, stops)]
}

fn has_shape(name: &str) -> bool {
    PREFIXES.iter().any(|&(prefix, in_a_row)| {
        name.strip_prefix(prefix).is_some_and(|rest| {
            let mut runs = rest.split(|c: char| !c.is_ascii_alphanumeric());
            rest.len() >= TOKEN_BYTES && runs.any(|run| run.len() >= in_a_row)
        })
    })
}

/// The password of the URL whose authority starts at `start`, with a user that may be a token.
fn of_url(text: &str, start: usize) -> Option<Range<usize>> {
    let url = head(&text[start..], is_space);
    let authority = &url[..until(url, 0, |c| c == '/')];
    // People leave a password's slash unescaped. Its start is then where a port would be.
    let has_no_port = || {
        let host_and_port = authority.rsplit_once(':');
        host_and_port.is_some_and(|(_, port)| port.parse::<u16>().is_err() && !port.ends_with(']'))
    };
    let end = authority.rfind('@').or_else(|| url.find('@').filter(|_| has_no_port()))?;
    match until(&url[..end], 0, |c| c == ':') {
        TOKEN_BYTES.. => Some(start..start + end),
        user => (user < end).then(|| start + user + 1..start + end),
    }
}

/// The words of `--api-key`, `HF_TOKEN`, `wandb.api_key` or `accessKey`, in lower case.
fn words(name: &str) -> Vec<String> {
    let (mut spaced, mut is_after_lower) = (String::new(), false);
    for c in name.chars() {
        spaced.extend((is_after_lower && c.is_ascii_uppercase()).then_some(' '));
        spaced.push(if c.is_ascii_alphabetic() { c.to_ascii_lowercase() } else { ' ' });
        is_after_lower = c.is_ascii_lowercase();
    }
    spaced.split_whitespace().map(String::from).collect()
}

fn names_secret(name: &str) -> bool {
    let mut words = words(name);
    words.pop_if(|last| is_in("value string", last));
    let Some(last) = words.pop() else { return false };
    let before = words.last().map_or("", String::as_str);
    match &*last {
        _ if name == "PWD" || words.first().is_some_and(|first| is_in(SWITCHES, first)) => false,
        "token" | "key" | "keys" => !is_in(OF_DATA, before),
        "tokens" => is_in(OF_ACCESS, before),
        last => is_in(WORDS, last) || ENDINGS.split(' ').any(|ending| last.ends_with(ending)),
    }
}

/// What follows a secret's name: `--name VALUE`, `name=VALUE`, `Name: VALUE` or `"name": "VALUE"`.
fn values(text: &str, place: Range<usize>) -> Vec<Range<usize>> {
    let (before, name) = (&text[..place.start], &text[place.clone()]);
    let unquoted = until(text, place.end, |c| !QUOTES.contains(&c));
    let mark = until(text, unquoted, |c| !is_space(c));
    let after_spaces = |from| until(text, from, |c| !is_space(c));
    let (start, is_apart) = match text[mark..].chars().next() {
        Some('=') if mark == unquoted => (mark + 1, false),
        Some('=' | ':') if !text[mark..].starts_with("::") => (after_spaces(mark + 1), false),
        Some(',') if name.starts_with('-') && mark > place.end => (after_spaces(mark + 1), true),
        _ if mark > unquoted && (name.starts_with('-') || name == "Bearer") => (mark, true),
        _ => return Vec::new(),
    };
    // The shell has taken the quotes from a value that has a word to itself.
    let is_script = before.ends_with("c\0") && !name.starts_with('-');
    let has_own_word = text[..start].ends_with('\0')
        || before.ends_with('\0') && !is_script && start == place.end + 1;
    let has_scheme = name.to_ascii_lowercase().ends_with("authorization");
    let separators = match before.trim_end_matches(QUOTES).chars().next_back() {
        Some('?' | '&') => "&#",
        Some('{' | ',') => ",}",
        Some(';') => ";",
        _ => "",
    };
    let value = |start: usize| match text[start..].trim_start_matches('\\').chars().next() {
        Some(quote @ ('"' | '\'' | '[')) if !text[..start].ends_with('\0') || !is_apart => {
            let inner = until(text, start, |c| c == quote) + 1;
            inner..closing(text, inner, if quote == '[' { ']' } else { quote }, inner > start + 1)
        }
        _ if has_own_word => start..until(text, start, |c| c == '\0'),
        _ if has_scheme => start..until(text, start, |c| c == '\0' || QUOTES.contains(&c)),
        _ => start..until(text, start, |c| is_space(c) || separators.contains(c)),
    };
    let is_value = |range: &Range<usize>| {
        let word = &text[range.clone()];
        let is_option = word.starts_with("--") || word.starts_with('-') && word.len() < TOKEN_BYTES;
        !(is_apart && is_option || is_in("true false none null", &word.to_ascii_lowercase()))
    };
    let mut found: Vec<_> = Some(value(start)).filter(is_value).into_iter().collect();
    // vLLM takes several keys. What has a slash or a dot is the model or the script.
    while is_apart
        && words(name).ends_with(&["api".into(), "key".into()])
        && let Some(last) = found.last().filter(|last| text[last.end..].starts_with(is_space))
    {
        let more = value(after_spaces(last.end));
        let is_plain = text[more.clone()].chars().all(|c| c != '.' && is_of_name(c) || c == '*');
        if more.is_empty() || !is_plain || !is_value(&more) {
            break;
        }
        found.push(more);
    }
    found
}

/// Where quoted text ends. Its quotes are escaped if it is itself inside a string.
fn closing(text: &str, inner: usize, quote: char, is_escaped: bool) -> usize {
    let ends = text[inner..].match_indices(quote).map(|(offset, _)| inner + offset);
    let mut ends = ends.filter(|&end| text[inner..end].ends_with('\\') == is_escaped);
    ends.next().map_or(text.len(), |end| end - usize::from(is_escaped))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::cases;

    /// With `|` between words, and `SECRET` for what must go.
    const MASKED: &[&str] = &[
        "vllm|serve|org/Llama-3|--api-key|SECRET|--port|8000",
        "vllm|serve|--api-key|SECRET|SECRET|org/Llama-3",
        "x|--hf-token=SECRET|--model=gpt2",
        "x|--hf_token|SECRET|gpt2|-hft|SECRET|--redis-password|SECRET|--key|SECRET",
        "env|HF_TOKEN=SECRET|PGPASSWORD=SECRET|AWS_SECRET_ACCESS_KEY=SECRET|python",
        "train.py|wandb.api_key=SECRET|+model=gpt2|--accessToken|SECRET",
        "vllm serve m --api-key SECRET --port 1",
        "bash|-lc|HF_TOKEN=SECRET vllm serve m --token 'SECRET' --password \"SECRET\" && ls",
        r#"x|--config|{"model": "m", "s3_secret_access_key": "SECRET", "api_keys": [SECRET]}"#,
        r#"sh|-c|x --config "{\"password\":\"SECRET\",\"n\":1}""#,
        r#"python|-c|run(["vllm", "--api-key", "SECRET", "--port", "1"]); login(token='SECRET')"#,
        "x|--options|a=1,token=SECRET,model=m|Name=n;AccountKey=SECRET;Suffix=s",
        "curl|-H|Authorization: SECRET|-H|X-API-Key: SECRET|-u|ann:SECRET|http://h/",
        "sh|-c|curl -H 'Authorization: SECRET' http://h/",
        "x|--db=postgres://ann:SECRET@db:5432/runs|redis://:SECRET@a,redis://b:SECRET@c/0",
        "x|ann:SECRET@tcp(db)/runs",
        "x|https://h/m.gguf?X-Amz-Signature=SECRET&sig=SECRET&part=1",
    ];

    fn masked(line: &str) -> String {
        let mut command = line.split('|').map(String::from).collect();
        mask_command(&mut command);
        command.join("|")
    }

    #[test]
    fn property_any_value_is_masked_and_all_else_stays() {
        for seed in cases(200) {
            let mut random = fastrand::Rng::with_seed(seed);
            let secret: String = (0..random.usize(6..60)).map(|_| random.alphanumeric()).collect();
            for line in MASKED {
                let expected = line.replace("SECRET", MASK).replace("AWS_***", "AWS_SECRET");
                let typed = expected.replace(MASK, &secret);
                assert_eq!(masked(&typed), expected, "seed {seed}");
                assert_eq!(masked(&expected), expected);
            }
        }
    }

    #[test]
    fn shapes_and_awkward_values_are_masked_whole() {
        let tail = "aB3dEfGh1jKlMnOpQrStUvWxYz012345";
        for (typed, expected) in [
            (format!("x|--from|hf_{tail}|sk-{tail},ghp_{tail}"), "x|--from|***|***,***"),
            (format!("python|-c|login('hf_{tail}')"), "python|-c|login('***')"),
            (format!("x|eyJ{tail}.{tail}.-{tail}|AKIA{}", "A7".repeat(8)), "x|***|***"),
            (
                format!("git|https://{tail}@h/r|https://{tail}:x@h"),
                "git|https://***@h/r|https://***@h",
            ),
            (format!("sh|-c|wandb login {}; ls", "0a".repeat(20)), "sh|-c|wandb login ***; ls"),
            (format!("x|--token|-{tail}"), "x|--token|***"),
            ("x|--password|a b'c|--pass=a b|y".into(), "x|--password|***|--pass=***|y"),
            ("x|--password|'a|y".into(), "x|--password|***|y"),
            ("x|s3://ann:a/b+c@h/k|ftp://ann:p@ss@h".into(), "x|s3://ann:***@h/k|ftp://ann:***@h"),
            ("x|-H|Authorization: Bearer a".into(), "x|-H|Authorization: ***"),
            ("x|-----BEGIN A KEY-----\nb\n-----END".into(), "x|-----BEGIN ***-----END"),
        ] {
            assert_eq!(masked(&typed), expected);
        }
    }

    #[test]
    fn what_only_looks_like_a_secret_stays() {
        for line in [
            "vllm|serve|meta-llama/Llama-3.1-8B|--max-num-batched-tokens|8192|--tokenizer|org/t",
            "x|--eos-token|</s>|--input-key|text|--num-key-value-heads|8|--key-dim|64",
            "x|--api-key-file|/run/key|--ssl-keyfile|k.pem|--use-auth-token|--model|m",
            "x|--use_auth_token|True|--no-auth|m|--token|-v|PWD=/home",
            "x|hf_transfer_is_a_package|hf_Llama-3-8B-Instruct|sk-learn-is-a-package",
            "x|--revision|0123456789abcdef0123456789abcdef01234567|hf://org/m@main",
            "x|ssh://git@h/r|http://h:8080/a@b|http://[::1]/a@b|rocm/vllm:latest@sha256:0a",
            "VLLM::Worker_TP3",
            "ray::Token::run",
            "python|-u|train.py|--token",
            "",
        ] {
            assert_eq!(masked(line), line);
        }
    }

    #[test]
    fn property_any_text_is_masked_without_a_panic() {
        let pieces = "--api-key token Authorization Bearer login -u -----BEGIN http :// : @ = / \
                      \\ \" ' [ ] { , ; ? & é \u{3000} \0 \t a";
        let pieces: Vec<_> = pieces.split(' ').chain([" "]).collect();
        for seed in cases(2000) {
            let mut random = fastrand::Rng::with_seed(seed);
            let text: String = (0..16).filter_map(|_| random.choice(&pieces).copied()).collect();
            assert!(mask(&format!("gpt2\0{text}")).starts_with("gpt2\0"), "seed {seed}");
        }
    }
}
