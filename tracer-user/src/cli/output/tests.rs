use std::os::unix::fs::{MetadataExt, symlink};

use super::*;

fn put(path: &Path, inputs: &[PathBuf], text: &str) -> anyhow::Result<()> {
    write_file(path, inputs, |out| Ok(out.write_all(text.as_bytes())?))
}

fn names(directory: &Path) -> Vec<String> {
    let entries = fs::read_dir(directory).unwrap();
    let mut names: Vec<_> =
        entries.map(|e| e.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

#[test]
fn a_file_is_private_and_never_written_through_a_hard_link() {
    let dir = tempfile::tempdir().unwrap();
    let (victim, out) = (dir.path().join("victim"), dir.path().join("out"));
    fs::write(&victim, "precious").unwrap();
    fs::hard_link(&victim, &out).unwrap();
    create(&out).unwrap().write_all(b"new").unwrap();
    assert_eq!(fs::read_to_string(&victim).unwrap(), "precious");
    assert_eq!(fs::read_to_string(&out).unwrap(), "new");
    assert_eq!(fs::metadata(&out).unwrap().mode() & 0o777, 0o600);
}

#[test]
fn our_own_link_is_followed_and_a_doubtful_one_is_not() {
    let dir = tempfile::tempdir().unwrap();
    let (real, link) = (dir.path().join("real"), dir.path().join("link"));
    fs::create_dir(&real).unwrap();
    symlink("real", &link).unwrap();
    put(&link.join("a"), &[], "a").unwrap();
    fs::hard_link(&link, dir.path().join("planted")).unwrap();
    let error = put(&dir.path().join("planted/b"), &[], "b").unwrap_err();
    assert!(format!("{error:#}").contains("planted is a link that another user"), "{error:#}");
    assert_eq!(names(&real), ["a"]);
}

#[test]
fn a_failure_leaves_the_old_file_and_nothing_else() {
    let dir = tempfile::tempdir().unwrap();
    let out = dir.path().join("out");
    put(&out, &[], "old").unwrap();
    let fail = |out: &mut (dyn Write + Send)| -> anyhow::Result<()> {
        out.write_all(&[0; 100_000])?;
        anyhow::bail!("bad input")
    };
    assert_eq!(write_file(&out, &[], fail).unwrap_err().to_string(), "bad input");
    let error = put(&out, &[dir.path().join("./out")], "new").unwrap_err();
    assert!(format!("{error:#}").contains("also an input"));
    assert_eq!(fs::read_to_string(&out).unwrap(), "old");
    assert_eq!(names(dir.path()), ["out"]);
}

#[test]
fn devices_are_written_and_errors_name_the_fix() {
    let dir = tempfile::tempdir().unwrap();
    create(Path::new("/dev/null")).unwrap().write_all(b"x").unwrap();
    let error = |path: &Path| format!("{:#}", put(path, &[], "x").unwrap_err());
    assert!(error(Path::new("/dev/full")).contains("free some space"));
    assert!(error(&dir.path().join("no/such")).contains("create its directory"));
    assert!(error(dir.path()).contains("it is a directory"));
}

#[test]
fn a_directory_is_made_or_added_to_whole() {
    let dir = tempfile::tempdir().unwrap();
    let out = dir.path().join("out/");
    let export = |names: &[&str], inputs: &[PathBuf]| {
        write_directory(&out, inputs, |to| {
            fs::create_dir(to.join("table"))?;
            Ok(names.iter().try_for_each(|name| fs::write(to.join("table").join(name), name))?)
        })
    };
    export(&["a"], &[]).unwrap();
    export(&["b"], &[]).unwrap();
    export(&["0", "a", "z"], &[out.join("table/a")]).unwrap_err();
    assert_eq!(names(dir.path()), ["out"]);
    assert_eq!(names(&out), ["table"]);
    assert_eq!(names(&out.join("table")), ["a", "b"]);
    assert_eq!(fs::metadata(out.join("table/b")).unwrap().mode() & 0o777, 0o600);
}
