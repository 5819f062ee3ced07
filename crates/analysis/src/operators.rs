//! PyTorch's operators, from the native frames of its dispatcher and of autograd.

use hsatrace_trace::{Frame, FrameKind};

/// The `file` of a frame that stands for an operator of another tool's trace.
pub const IMPORTED: &str = "[operator]";
/// How Kineto's name begins for what autograd does around a node.
const IMPORTED_ENGINE: &str = "autograd::engine::";

/// The C++ name of an operator ends in its overload's. Most of those begin with a capital, and these
/// are the common others.
const OVERLOADS: &str = "correction decimals device dim dimname dims dtype dtype_layout float \
    generator grad_input input int low memory_format names other out padding padding_idx self src \
    stable start start_step tensor_lr two value vec";
/// Operators whose own names end as an overload's would.
const WHOLE: [&str; 4] =
    ["affine_grid_generator", "norm_except_dim", "take_along_dim", "unique_dim"];

pub(crate) fn is_imported_operator(frame: &Frame) -> bool {
    frame.file.as_deref() == Some(IMPORTED)
}

/// Whether it is where a thread of autograd's own begins. Those run the backward pass on a GPU.
pub fn begins_autograds_thread(frame: &Frame) -> bool {
    let function = frame.function.as_deref().unwrap_or_default();
    function.starts_with("torch::autograd::") && function.contains("thread_init(")
        || function.starts_with(IMPORTED_ENGINE)
}

/// Whether it is the innermost Python frame of a thread that has asked for a backward pass.
pub fn waits_for_autograd(frame: &Frame) -> bool {
    let names = ["_engine_run_backward", "backward", "grad"];
    frame.file.as_deref().is_some_and(|file| file.contains("torch/autograd/"))
        && frame.function.as_deref().is_some_and(|name| names.contains(&name))
}

/// The operator that a frame runs, as PyTorch's profiler names it: `aten::mm` or `MmBackward0`.
pub fn of_frame(frame: &Frame) -> Option<String> {
    let function = frame.function.as_deref().filter(|_| frame.kind == FrameKind::Native)?;
    if is_imported_operator(frame) {
        return (!function.starts_with(IMPORTED_ENGINE)).then(|| function.into());
    }
    let class = |namespace: &str, methods: &[&str]| {
        let (class, rest) = function.strip_prefix(namespace)?.split_once("::")?;
        methods.contains(&rest.split('(').next()?).then_some(class)
    };
    match class("at::_ops::", &["call", "redispatch"]) {
        Some(name) => Some(format!("aten::{}", without_overload(name))),
        None => class("torch::autograd::generated::", &["apply"]).map(String::from),
    }
}

fn without_overload(name: &str) -> &str {
    let least = WHOLE.iter().find(|it| name.starts_with(*it)).map_or(1, |it| it.len());
    let begins_overload = |&(at, _): &(usize, &str)| {
        let rest = &name[at + 1..];
        let is_listed =
            |it: &str| rest.strip_prefix(it).is_some_and(|end| ["", "_out"].contains(&end));
        at >= least
            && (rest.starts_with(|c: char| c.is_ascii_uppercase())
                || OVERLOADS.split(' ').any(is_listed)
                || ["dim_", "int_", "self_"].iter().any(|it| rest.starts_with(it)))
    };
    name.match_indices('_').find(begins_overload).map_or(name, |(at, _)| &name[..at])
}

/// The operator that a stack's work is charged to: the outermost of ATen's. Where autograd called
/// that for a gradient and its name does not say so, it is autograd's node, such as `MmBackward0`.
pub fn of_stack(frames: &[Frame]) -> Option<String> {
    let all = frames.iter().enumerate().filter_map(|(place, it)| Some((place, of_frame(it)?)));
    let all: Vec<_> = all.collect();
    let Some((place, name)) = all.iter().rfind(|(_, name)| name.starts_with("aten::")) else {
        let has_namespace = |(_, name): &&(usize, String)| name.contains("::");
        return all.iter().rfind(has_namespace).or(all.first()).map(|it| it.1.clone());
    };
    let python = frames[*place..].iter().position(|it| it.kind == FrameKind::Python);
    let callers = place + 1..python.map_or(frames.len(), |above| place + above);
    let node = all.iter().find(|(at, name)| callers.contains(at) && name.contains("Backward"));
    Some(node.filter(|_| !name.contains("backward")).map_or(name, |it| &it.1).clone())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn operator(functions: &[&str]) -> Option<String> {
        let frame = |name: &&str| Frame {
            function: Some((*name).into()),
            kind: if *name == "python" { FrameKind::Python } else { FrameKind::Native },
            ..Frame::default()
        };
        of_stack(&Vec::from_iter(functions.iter().map(frame)))
    }

    #[test]
    fn an_operator_has_its_name_without_its_overload() {
        for (class, name) in [
            ("mm", "mm"),
            ("mm_out", "mm"),
            ("add_Tensor", "add"),
            ("add__Tensor", "add_"),
            ("copy_", "copy_"),
            ("_to_copy", "_to_copy"),
            ("sum_dim_IntList", "sum"),
            ("to_dtype_layout", "to"),
            ("native_dropout", "native_dropout"),
            ("softmax_int", "softmax"),
            ("gelu_backward_grad_input", "gelu_backward"),
            ("mean_dim", "mean"),
            ("take_along_dim_out", "take_along_dim"),
            ("repeat_interleave_self_int", "repeat_interleave"),
            ("_fused_adamw__tensor_lr", "_fused_adamw_"),
        ] {
            let function = format!("at::_ops::{class}::call(at::Tensor const&)");
            assert_eq!(operator(&[&function]), Some(format!("aten::{name}")));
        }
        assert_eq!(
            operator(&["at::_ops::mm::call(int)::{lambda()#1}::operator()", "main"]).unwrap(),
            "aten::mm"
        );
        assert_eq!(operator(&["at::native::mm(int)", "main"]), None);
    }

    #[test]
    fn the_outermost_operator_counts_and_a_gradient_is_told_from_the_forward_pass() {
        let (mm, linear) = ("at::_ops::mm::call()", "at::_ops::linear::call()");
        let node = "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)";
        assert_eq!(operator(&["python", mm, linear, "python"]).unwrap(), "aten::linear");
        assert_eq!(operator(&[mm, node]).unwrap(), "MmBackward0");
        assert_eq!(operator(&[node]).unwrap(), "MmBackward0");
        assert_eq!(
            operator(&["at::_ops::gelu_backward::call()", node]).unwrap(),
            "aten::gelu_backward"
        );
        // A checkpoint computes the forward pass again.
        assert_eq!(operator(&[mm, "python", node]).unwrap(), "aten::mm");
    }
}
