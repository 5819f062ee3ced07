//! Which Kubernetes pod a process is in, and how people name one.

use std::{hash::BuildHasher, path::Path};

use anyhow::{Result, bail};
use hsatrace_trace::Process;
use rustc_hash::FxBuildHasher;

use super::{
    cgroup::Placement,
    root::Root,
    timeout::{Source, read_with_timeout},
};

/// A pod's namespace and name.
type Names = (Option<String>, Option<String>);

/// Fills in the fields of a process's pod.
pub fn describe(process: &mut Process, placement: &Placement) {
    let Some(uid) = &placement.pod_uid else { return };
    let from_kubelet = from_kubelet(Path::new("/"), &uid.id);
    process.pod_verified = Some(from_kubelet.is_some() && !uid.is_nested);
    let root = format!("/proc/{}/root", process.owner.pid);
    let inside = move || from_inside(Path::new(&root));
    (process.namespace, process.pod) = from_kubelet
        .or_else(|| read_with_timeout(Source::Pod(FxBuildHasher.hash_one(&uid.id)), inside).ok()?)
        .unwrap_or_default();
    process.pod_uid = Some(uid.id.clone());
}

/// The kubelet keeps each pod's logs in `NAMESPACE_NAME_UID`.
fn from_kubelet(root: &Path, uid: &str) -> Option<Names> {
    let dirs = Root::open(root).ok()?.list("var/log/pods").ok()?;
    let dir = dirs.iter().find_map(|dir| dir.strip_suffix(uid)?.strip_suffix('_'))?;
    let (namespace, name) = dir.split_once('_')?;
    Some((Some(namespace.to_owned()), Some(name.to_owned())))
}

/// The pod's author controls both files.
fn from_inside(root: &Path) -> Option<Names> {
    let files = Root::open(root).ok()?;
    let name = |path| files.value(path).filter(|name: &String| (1..=253).contains(&name.len()));
    Some((name("var/run/secrets/kubernetes.io/serviceaccount/namespace"), name("etc/hostname")))
}

/// A pod as people name it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PodName {
    /// With none, a pod of this name in any namespace.
    namespace: Option<String>,
    /// Its name or its UID.
    name: String,
}

impl PodName {
    /// `[NAMESPACE/]NAME`, also as `kubectl get -o name` and our own tables print it.
    pub fn parse(text: &str) -> Result<Self> {
        let bare = text.trim().trim_start_matches("pod:").trim_end_matches('?');
        let (namespace, name) = match bare.split('/').collect::<Vec<_>>()[..] {
            [name] | ["pod" | "pods", name] if !name.is_empty() => (None, name),
            [namespace, name] if !namespace.is_empty() && !name.is_empty() => {
                (Some(namespace.to_owned()), name)
            }
            _ => bail!("`{text}` is not a pod: give NAME or NAMESPACE/NAME"),
        };
        Ok(Self { namespace, name: name.to_owned() })
    }

    pub fn holds(&self, process: &Process) -> bool {
        [&process.pod, &process.pod_uid].iter().any(|name| name.as_ref() == Some(&self.name))
            && (self.namespace.is_none() || process.namespace == self.namespace)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::host::scratch::tree;

    #[test]
    fn a_pod_is_named_by_the_kubelet_or_from_inside() {
        let root = tree(&[
            ("var/log/pods/ml_train-0_12-34/main/0.log", ""),
            ("etc/hostname", "train-0\n"),
            ("var/run/secrets/kubernetes.io/serviceaccount/namespace", "ml"),
        ]);
        let names = Some((Some("ml".into()), Some("train-0".into())));
        assert_eq!(from_kubelet(root.path(), "12-34"), names);
        assert_eq!(from_kubelet(root.path(), "34"), None);
        assert_eq!(from_inside(root.path()), names);
    }

    #[test]
    fn pods_are_read_as_kubectl_prints_them() {
        let pod =
            |space: Option<&str>| PodName { namespace: space.map(String::from), name: "a".into() };
        let read = ["a ", "pod/a", "ml/a", "pod:ml/a?"].map(|text| PodName::parse(text).unwrap());
        assert_eq!(read, [pod(None), pod(None), pod(Some("ml")), pod(Some("ml"))]);
        assert!(["", "ml/", "a/b/c"].iter().all(|text| PodName::parse(text).is_err()));
    }
}
