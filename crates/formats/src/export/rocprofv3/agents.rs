//! An agent's fields as rocprofv3 names them.

use hsatrace_trace::{Agent, AgentType};
use serde_json::{Map, Value, json};

use crate::export::subjects::Trace;

/// The columns of `agent_info.csv`. The JSON has the same in lower case.
pub(super) const COLUMNS: &str = "Node_Id Logical_Node_Id Agent_Type Cpu_Cores_Count Simd_Count \
    Cpu_Core_Id_Base Simd_Id_Base Max_Waves_Per_Simd Lds_Size_In_Kb Gds_Size_In_Kb Num_Gws \
    Wave_Front_Size Num_Xcc Cu_Count Array_Count Num_Shader_Banks Simd_Arrays_Per_Engine \
    Cu_Per_Simd_Array Simd_Per_Cu Max_Slots_Scratch_Cu Gfx_Target_Version Vendor_Id Device_Id \
    Location_Id Domain Drm_Render_Minor Num_Sdma_Engines Num_Sdma_Xgmi_Engines \
    Num_Sdma_Queues_Per_Engine Num_Cp_Queues Max_Engine_Clk_Ccompute Max_Engine_Clk_Fcompute \
    Sdma_Fw_Version Fw_Version Capability Cu_Per_Engine Max_Waves_Per_Cu Family_Id \
    Workgroup_Max_Size Grid_Max_Size Local_Mem_Size Hive_Id Gpu_Id Workgroup_Max_Dim_X \
    Workgroup_Max_Dim_Y Workgroup_Max_Dim_Z Grid_Max_Dim_X Grid_Max_Dim_Y Grid_Max_Dim_Z Name \
    Vendor_Name Product_Name Model_Name";

pub(super) fn type_name(agent: &Agent) -> &'static str {
    if agent.agent_type == AgentType::Cpu { "CPU" } else { "GPU" }
}

/// Its place among the agents of its type.
pub(super) fn type_index(agent: &Agent, trace: &Trace) -> usize {
    trace
        .agents
        .range(..agent.node)
        .filter(|(_, other)| other.agent_type == agent.agent_type)
        .count()
}

/// A value for each of [`COLUMNS`], by its name in lower case.
pub(super) fn fields(agent: &Agent) -> Map<String, Value> {
    let is_gpu = agent.agent_type == AgentType::Gpu;
    let property = |name: &str| agent.properties.get(name).copied();
    let compute_units = agent.compute_units.filter(|_| is_gpu).map(u64::from);
    let engines = || property("array_count")?.checked_div(property("simd_arrays_per_engine")?);
    let derived = |name: &str| match name {
        "node_id" | "logical_node_id" => Some(agent.node.into()),
        "gpu_id" => agent.gpu_id.map(u64::from),
        "cu_count" => compute_units,
        "num_shader_banks" => engines(),
        "cu_per_engine" => compute_units?.checked_div(engines()?),
        "max_waves_per_cu" => property("max_waves_per_simd")?.checked_mul(property("simd_per_cu")?),
        _ => None,
    };
    let value = |name: &str| match name {
        "agent_type" => json!(type_name(agent)),
        "name" => json!(agent.name.as_deref().unwrap_or_default()),
        "vendor_name" => json!(if is_gpu { "AMD" } else { "CPU" }),
        "product_name" => json!(agent.product.as_deref().unwrap_or_default()),
        "model_name" => json!(""),
        _ => json!(property(name).or_else(|| derived(name)).unwrap_or(0)),
    };
    COLUMNS.split(' ').map(str::to_lowercase).map(|name| (name.clone(), value(&name))).collect()
}
