//! SPIR-V from CubeCL 0.11, repaired to be valid and to say what it means.

mod speed;

use std::collections::{HashMap, HashSet};

use cubecl::prelude::KernelDefinition;
use cubecl::{Compiler, WgpuCompilationOptions};
use rspirv::binary::Assemble;
use rspirv::dr::{Instruction, Module, Operand};
use rspirv::spirv::{
    BuiltIn, Capability, Decoration, ExecutionMode, MemoryAccess, MemorySemantics, Op, StorageClass, Word,
};

use crate::device::Spirv;
use speed::{keep_halves_paired, keep_loops_rolled, push_numbers};

/// The kernel finds its first `pushed` numbers among its push constants.
pub fn translate(kernel: KernelDefinition, spirv: Spirv, pushed: usize) -> Result<Vec<u8>, String> {
    // Every optional feature stays off, so that all drivers get the plainest code, and the code that was tested.
    let mut options = WgpuCompilationOptions { supports_vulkan_compiler: true, ..Default::default() };
    options.vulkan.max_spirv_version = spirv.version;
    options.vulkan.max_vector_size = 4;
    options.vulkan.push_constant_size = 128;
    let compiled = cubecl::wgpu::vulkan::VkSpirvCompiler::default().compile(kernel, &options);
    let module = compiled.map_err(|cause| cause.to_string())?.module.ok_or("the compiler gave no module")?;
    let mut module = std::sync::Arc::unwrap_or_clone(module);
    retype_shared_variables(&mut module);
    separate_built_ins(&mut module).ok_or("its built-ins are not where they were expected")?;
    share_workgroup_accesses(&mut module);
    if pushed > 0 {
        push_numbers(&mut module, pushed as u32).ok_or("its numbers are not where they were expected")?;
    }
    keep_loops_rolled(&mut module);
    keep_halves_paired(&mut module);
    if spirv.rounds_to_nearest {
        round_to_nearest(&mut module);
    }
    Ok(bytemuck::cast_slice(&module.assemble()).to_vec())
}

fn new_id(module: &mut Module) -> Word {
    let header = module.header.as_mut().expect("a compiled module has a header");
    header.bound += 1;
    header.bound - 1
}

/// The result of the type or constant with these operands, which is added if the module has none.
fn declared(module: &mut Module, op: Op, result_type: Option<Word>, operands: Vec<Operand>) -> Word {
    let is_same = |it: &&Instruction| (it.class.opcode, it.result_type, &it.operands) == (op, result_type, &operands);
    let existing = module.types_global_values.iter().find(is_same).and_then(|it| it.result_id);
    existing.unwrap_or_else(|| {
        let id = new_id(module);
        module.types_global_values.push(Instruction::new(op, result_type, Some(id), operands));
        id
    })
}

fn word_type(module: &mut Module) -> Word {
    declared(module, Op::TypeInt, None, vec![Operand::LiteralBit32(32), Operand::LiteralBit32(0)])
}

fn half_type(module: &Module) -> Option<Word> {
    let is_half = |it: &&Instruction| it.class.opcode == Op::TypeFloat && it.operands[0] == Operand::LiteralBit32(16);
    module.types_global_values.iter().find(is_half)?.result_id
}

fn require(module: &mut Module, capability: Capability) {
    if module.capabilities.iter().all(|it| it.operands[0] != capability.into()) {
        module.capabilities.push(Instruction::new(Op::Capability, None, None, vec![capability.into()]));
    }
}

fn is_shared(pointer_type: &&Instruction) -> bool {
    pointer_type.class.opcode == Op::TypePointer && pointer_type.operands[0] == StorageClass::Workgroup.into()
}

fn code(module: &mut Module) -> impl Iterator<Item = &mut Vec<Instruction>> {
    module.functions.iter_mut().flat_map(|function| &mut function.blocks).map(|block| &mut block.instructions)
}

/// Unless it may lay shared memory out explicitly, CubeCL declares each shared array as a pointer to one, and then uses
/// it as the array. Mesa's drivers crash on that.
fn retype_shared_variables(module: &mut Module) {
    let globals = &mut module.types_global_values;
    let mut pointees: HashMap<_, _> =
        globals.iter().filter(is_shared).map(|it| (it.result_id, it.operands[1].id_ref_any())).collect();
    let pointers: HashSet<_> = pointees.keys().copied().collect();
    pointees.retain(|_, pointee| pointers.contains(pointee));
    globals.retain(|it| !pointees.contains_key(&it.result_id));
    for global in globals {
        global.result_type = pointees.get(&global.result_type).copied().unwrap_or(global.result_type);
    }
}

/// CubeCL gathers the built-ins in one block, as a vertex shader's outputs are. Vulkan forbids that for `SubgroupId`.
/// This gives each a variable of its own.
fn separate_built_ins(module: &mut Module) -> Option<()> {
    let globals = module.types_global_values.clone();
    let global = |id: Word| globals.iter().find(|it| it.result_id == Some(id));
    let is_input = |it: &&Instruction| it.class.opcode == Op::Variable && it.operands[0] == StorageClass::Input.into();
    let block = globals.iter().find(is_input)?;
    let pointer = global(block.result_type?)?;
    let members = global(pointer.operands[1].id_ref_any()?)?;
    let (block, mut removed) =
        (block.result_id?, HashSet::from([block.result_id?, pointer.result_id?, members.result_id?]));

    let mut variables = HashMap::new();
    for annotation in module.annotations.clone() {
        let [Operand::IdRef(_), Operand::LiteralBit32(member), _, Operand::BuiltIn(built_in)] = annotation.operands[..]
        else {
            continue;
        };
        let member_type = members.operands[member as usize].clone();
        let pointer = declared(module, Op::TypePointer, None, vec![StorageClass::Input.into(), member_type]);
        let id = new_id(module);
        let variable = Instruction::new(Op::Variable, Some(pointer), Some(id), vec![StorageClass::Input.into()]);
        module.types_global_values.push(variable);
        let decoration = vec![Operand::IdRef(id), Decoration::BuiltIn.into(), built_in.into()];
        module.annotations.push(Instruction::new(Op::Decorate, None, None, decoration));
        module.entry_points[0].operands.push(Operand::IdRef(id));
        if matches!(built_in, BuiltIn::SubgroupId | BuiltIn::SubgroupSize | BuiltIn::SubgroupLocalInvocationId) {
            require(module, Capability::GroupNonUniform);
        }
        variables.insert(member, id);
    }

    // A chain into the block loses its first index. If that was its only one, its readers take the variable itself.
    let mut replaced = HashMap::new();
    for chain in code(module).flatten().filter(|it| it.operands.first() == Some(&Operand::IdRef(block))) {
        let Operand::LiteralBit32(member) = global(chain.operands.remove(1).id_ref_any()?)?.operands[0] else {
            return None;
        };
        chain.operands[0] = Operand::IdRef(*variables.get(&member)?);
        if chain.operands.len() == 1 {
            replaced.insert(chain.result_id?, chain.operands[0].clone());
        }
    }
    removed.extend(replaced.keys());
    let is_kept = |id: Option<Word>| id.is_none_or(|id| !removed.contains(&id));
    for instructions in code(module) {
        instructions.retain(|it| is_kept(it.result_id));
        for operand in instructions.iter_mut().flat_map(|it| &mut it.operands) {
            if let Some(variable) = operand.id_ref_any().and_then(|id| replaced.get(&id)) {
                *operand = variable.clone();
            }
        }
    }
    module.types_global_values.retain(|it| is_kept(it.result_id));
    module.entry_points[0].operands.retain(|operand| is_kept(operand.id_ref_any()));
    for list in [&mut module.annotations, &mut module.debug_names] {
        list.retain(|it| is_kept(it.operands[0].id_ref_any()));
    }
    Some(())
}

/// Under the Vulkan memory model an access is private to its thread unless it says otherwise, and no barrier orders
/// it. This marks each access to shared memory, and has each barrier make the writes before it visible after it.
///
/// The accesses could do that themselves, as a GLSL compiler's do. But Mesa then puts a fence beside every one, which
/// more than doubles the cycles that Intel's compiler estimates for a convolution.
fn share_workgroup_accesses(module: &mut Module) {
    let types: HashSet<_> = module.types_global_values.iter().filter(is_shared).map(|it| it.result_id).collect();
    let pointers = module.all_inst_iter().filter(|it| types.contains(&it.result_type));
    let pointers: HashSet<Word> = pointers.filter_map(|it| it.result_id).collect();
    let ordering = MemorySemantics::ACQUIRE_RELEASE | MemorySemantics::WORKGROUP_MEMORY;
    let semantics = ordering | MemorySemantics::MAKE_AVAILABLE | MemorySemantics::MAKE_VISIBLE;
    let word = word_type(module);
    let semantics = declared(module, Op::Constant, Some(word), vec![Operand::LiteralBit32(semantics.bits())]);
    for it in code(module).flatten() {
        match it.class.opcode {
            // The kernels have one kind of barrier, which is for the workgroup's shared memory.
            Op::ControlBarrier => it.operands[2] = Operand::IdMemorySemantics(semantics),
            Op::Load | Op::Store | Op::CooperativeMatrixLoadKHR | Op::CooperativeMatrixStoreKHR
                if it.operands[0].id_ref_any().is_some_and(|pointer| pointers.contains(&pointer)) =>
            {
                let old = it.operands.iter().position(|it| matches!(it, Operand::MemoryAccess(_)));
                // CubeCL's only flag is the alignment, which shared memory does not need.
                it.operands.truncate(old.unwrap_or(usize::MAX));
                it.operands.push(MemoryAccess::NON_PRIVATE_POINTER.into());
            }
            _ => {}
        }
    }
}

/// Rounding toward zero would shrink every activation and gradient a little, in the same direction.
fn round_to_nearest(module: &mut Module) {
    if half_type(module).is_some() {
        let half = Operand::LiteralBit32(16);
        require(module, Capability::RoundingModeRTE);
        let mode = vec![module.entry_points[0].operands[1].clone(), ExecutionMode::RoundingModeRTE.into(), half];
        module.execution_modes.push(Instruction::new(Op::ExecutionMode, None, None, mode));
    }
}
