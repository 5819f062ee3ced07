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
const OF_DATA: &str = "answer audio bos cache checkpoint chosen cls column content data end eod eos \
                       eot first fn image input json label last mask max messages metric model next \
                       num output pad per placeholder prompt question rejected response reward sep \
                       sort special start stop target text unk video";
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
    let word_after = |from| {
        let start = until(text, from, |c| !is_space(c) && !QUOTES.contains(&c));
        start..until(text, start, |c| is_space(c) || QUOTES.contains(&c) || ";&".contains(c))
    };
    let one = if has_shape(name) {
        Some(place)
    } else if name == "-----BEGIN" {
        let start = word_after(place.end).start;
        Some(start..text[start..].find("-----END").map_or(text.len(), |end| start + end))
    } else if rest.starts_with("://") {
        of_url(text, place.end + 3)
    } else if names_secret(name) {
        return values(text, place);
    } else if name == "login" && rest.starts_with(is_space) {
        // As in `wandb login --relogin KEY`.
        let words =
            std::iter::successors(Some(word_after(place.end)), |it| Some(word_after(it.end)));
        let digits = |it: &Range<usize>| {
            text[it.clone()].bytes().rev().take_while(u8::is_ascii_hexdigit).count()
        };
        words.take(3).find(|word| digits(word) >= 2 * TOKEN_BYTES)
    } else if matches!(name, "-u" | "--user") && rest.starts_with(|c| is_space(c) || c == '=') {
        let pair = word_after(place.end);
        text[pair.clone()].find(':').map(|colon| pair.start + colon + 1..pair.end)
    } else if let Some(rest) = rest.strip_prefix(':') {
        // `USER:PASSWORD@HOST` with no scheme. An image's digest and `pass@1` look like that.
        let after = head(rest, |c| is_space(c) || "/\"".contains(c));
        let is_host = |host: &str| !host.starts_with("sha256") && host.parse::<u32>().is_err();
        let end = after.rfind('@').filter(|&at| is_host(&after[at + 1..]));
        end.map(|at| place.end + 1..place.end + 1 + at)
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
    let url = head(&text[start..], |c| is_space(c) || c == '"');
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
    words.pop_if(|last| is_in("read ro rw string value write", last));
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
    let unquoted = until(text, place.end, |c| !QUOTES.contains(&c) && c != ']');
    let after_spaces = |from| until(text, from, |c| !is_space(c));
    let (mark, is_option) = (after_spaces(unquoted), name.starts_with('-'));
    // As in `aws configure set aws_secret_access_key VALUE`.
    let is_setting = before.ends_with(is_space)
        && name.contains('_')
        && !name.contains(|c: char| c.is_ascii_uppercase());
    let (start, is_apart) = match text[mark..].chars().next() {
        Some('=') if mark == unquoted => (mark + 1, false),
        Some('=' | ':') if !text[mark..].starts_with("::") => (after_spaces(mark + 1), false),
        Some(',') if is_option && mark > place.end => (after_spaces(mark + 1), true),
        _ if mark > unquoted && (is_option || is_setting || name == "Bearer") => (mark, true),
        _ => return Vec::new(),
    };
    // The shell has taken the quotes from a value that has a word to itself.
    let has_own_word = text[..start].ends_with('\0')
        || before.ends_with('\0') && start == place.end + 1 && (is_option || !takes_script(before));
    let is_header = text[place.end..].starts_with(':')
        && (before.ends_with(['"', '\'', '\0']) || name.ends_with("uthorization"));
    let separators =
        match before.trim_end_matches(|c| c == ' ' || QUOTES.contains(&c)).chars().next_back() {
            Some('?' | '&') => "&#",
            Some('{' | ',') => ",}",
            Some(';') => ";",
            _ => "",
        };
    let value = |start: usize| match text[start..].trim_start_matches('\\').chars().next() {
        Some(open @ ('"' | '\'' | '[' | '{')) if !text[..start].ends_with('\0') || !is_apart => {
            let inner = until(text, start, |c| c == open) + 1;
            let close = [('[', ']'), ('{', '}')].into_iter().find(|pair| pair.0 == open);
            inner..closing(text, inner, close.map_or(open, |pair| pair.1), inner > start + 1)
        }
        _ if is_header => start..until(text, start, |c| c == '\0' || QUOTES.contains(&c)),
        _ => {
            let ends =
                |c| if has_own_word { c == '\0' } else { is_space(c) || separators.contains(c) };
            let end = until(text, start, ends);
            start..if is_option || is_apart {
                end
            } else {
                start + first_of_list(&text[start..end])
            }
        }
    };
    let is_value = |range: &Range<usize>| {
        let word = &text[range.clone()];
        let is_option = word.starts_with("--") || word.starts_with('-') && word.len() < TOKEN_BYTES;
        !(is_apart && is_option || is_in("true false none null", &word.to_ascii_lowercase()))
    };
    let mut found: Vec<_> = Some(value(start)).filter(is_value).into_iter().collect();
    // vLLM takes several keys. A word that is shorter, or has a slash or a dot, is the model.
    while is_apart
        && name.replace('_', "-").trim_end_matches('s').ends_with("api-key")
        && let Some(last) = found.last().filter(|last| text[last.end..].starts_with([' ', '\0']))
        && !text[last.clone()].ends_with(';')
    {
        let more = value(last.end + 1);
        let least = if text[last.clone()] == *MASK { TOKEN_BYTES } else { last.len() };
        let is_key = more.len() >= least.clamp(1, TOKEN_BYTES)
            && !text[more.clone()].contains(['/', '.', '&', '|', '>']);
        if !is_key || !is_value(&more) {
            break;
        }
        found.push(more);
    }
    found
}

/// Whether the last word of `before` is like `-c`, `-lc` or `--wrap`.
fn takes_script(before: &str) -> bool {
    let word = before.rsplit('\0').nth(1).unwrap_or_default();
    is_in("-- --wrap --command", word)
        || word.starts_with('-') && !word.starts_with("--") && word.contains('c')
}

/// The length of the first value of `VALUE,name=VALUE`.
fn first_of_list(text: &str) -> usize {
    let is_assigned = |rest: &str| {
        rest.trim_start_matches(is_of_name).starts_with('=') && rest.starts_with(is_of_name)
    };
    text.match_indices(',')
        .map(|comma| comma.0)
        .find(|&at| is_assigned(&text[at + 1..]))
        .unwrap_or(text.len())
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
        "vllm|serve|--api-keys|SECRET|SECRET|gpt2",
        "sh|-ce|HF_TOKEN_WRITE=SECRET x --api-key SECRET\npython bench.py --model m",
        r#"python|-c|os.environ["HF_TOKEN"]="SECRET"; main()"#,
        "aws|configure|set|aws_secret_access_key|SECRET|--user=ann:SECRET",
        "lm_eval|--model_args|token=SECRET,pretrained=org/m|--export=HF_TOKEN=SECRET,MODEL=m",
        r#"x|{"auth": {SECRET}, "use_auth_token": true}"#,
        r#"sh|-c|curl -H "Cookie: SECRET" h"#,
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
            (
                format!("sh|-c|wandb login --relogin 'local-{}'&& ls", "0a".repeat(20)),
                "sh|-c|wandb login --relogin '***'&& ls",
            ),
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
            r#"x|{"url":"http://h:8000","email":"ann@x.com"}|eval:pass@1|-e|HF_TOKEN|image"#,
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
