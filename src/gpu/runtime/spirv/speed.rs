//! Changes to a module that only make it faster, and that CubeCL has no words for.

use std::collections::{HashMap, HashSet};

use rspirv::dr::{Instruction, Module, Operand};
use rspirv::spirv::{Decoration, LoopControl, Op, StorageClass, Word};

use super::{code, declared, half_type, new_id, word_type};

/// CubeCL reads every number through the last address among the push constants. This adds the first `count` of them to
/// the push constants themselves, and reads those there.
pub fn push_numbers(module: &mut Module, count: u32) -> Option<()> {
    let (pushed, globals) = (Operand::from(StorageClass::PushConstant), module.types_global_values.clone());
    let global = |id: Word| globals.iter().find(|it| it.result_id == Some(id));
    let variable = globals.iter().find(|it| it.class.opcode == Op::Variable && it.operands[0] == pushed)?;
    let block = global(global(variable.result_type?)?.operands[1].id_ref_any()?)?;
    let (addresses, table_type) = (block.operands.len() as u32, block.operands.last()?.id_ref_any());
    let is_table = |it: &&Instruction| it.class.opcode == Op::Load && it.result_type == table_type;
    let tables: HashSet<_> = module.all_inst_iter().filter(is_table).map(|it| it.result_id).collect();

    // A type must be declared before the block that has it.
    let word = word_type(module);
    let all = &mut module.types_global_values;
    let declaration = all.remove(all.iter().position(|it| it.result_id == Some(word))?);
    all.insert(0, declaration);
    let members = &mut all.iter_mut().find(|it| it.result_id == block.result_id)?.operands;
    members.extend((0..count).map(|_| Operand::IdRef(word)));
    let mut member_of = Vec::new();
    for number in 0..count {
        let (member, offset) = (Operand::LiteralBit32(addresses + number), 8 * addresses + 4 * number);
        let decoration = vec![
            Operand::IdRef(block.result_id?),
            member.clone(),
            Decoration::Offset.into(),
            Operand::LiteralBit32(offset),
        ];
        module.annotations.push(Instruction::new(Op::MemberDecorate, None, None, decoration));
        member_of.push(declared(module, Op::Constant, Some(word), vec![member]));
    }

    let pointer = declared(module, Op::TypePointer, None, vec![pushed, Operand::IdRef(word)]);
    let constant = |operand: &Operand| match global(operand.id_ref_any()?)?.operands[..] {
        [Operand::LiteralBit32(value)] => Some(value as usize),
        _ => None,
    };
    let mut moved = HashSet::new();
    for instruction in code(module).flatten() {
        let first = instruction.operands.first().and_then(Operand::id_ref_any);
        if instruction.class.opcode == Op::Load && moved.contains(&first) {
            // Its alignment is only for addresses.
            instruction.operands.truncate(1);
        } else if let [_, array, index] = &instruction.operands[..]
            && tables.contains(&first)
            && constant(array) == Some(0)
            && let Some(&member) = member_of.get(constant(index)?)
        {
            instruction.operands = vec![Operand::IdRef(variable.result_id?), Operand::IdRef(member)];
            instruction.result_type = Some(pointer);
            moved.insert(instruction.result_id);
        }
    }
    Some(())
}

/// Forbids unrolling a loop that has a barrier. NVIDIA's compiler makes eight copies of a convolution's, which takes
/// it seconds, and so many registers that half as many workgroups fit on a core.
pub fn keep_loops_rolled(module: &mut Module) {
    for function in &mut module.functions {
        let blocks: HashMap<_, _> = function.blocks.iter().map(|it| (it.label_id(), it.instructions.clone())).collect();
        for block in &mut function.blocks {
            let mut left = vec![block.label_id()];
            let Some(merge) = block.instructions.iter_mut().find(|it| it.class.opcode == Op::LoopMerge) else {
                continue;
            };
            // The loop is all that its header leads to without passing its merge block.
            let mut seen = HashSet::from([merge.operands[0].id_ref_any()]);
            while let Some(label) = left.pop() {
                let Some(instructions) = blocks.get(&label).filter(|_| seen.insert(label)) else { continue };
                if instructions.iter().any(|it| it.class.opcode == Op::ControlBarrier) {
                    merge.operands[2] = LoopControl::DONT_UNROLL.into();
                }
                let targets = instructions.last().into_iter().flat_map(|branch| &branch.operands);
                left.extend(targets.map(Operand::id_ref_any));
            }
        }
    }
}

/// Carries four f16 from one block to the next as two words. Mesa otherwise takes them apart there, so that each needs
/// a register, and a load that was started early is waited for at once.
pub fn keep_halves_paired(module: &mut Module) {
    let Some(half) = half_type(module) else { return };
    let word = word_type(module);
    let [halves, words] = [(half, 4), (word, 2)].map(|(element, count)| {
        declared(module, Op::TypeVector, None, vec![Operand::IdRef(element), Operand::LiteralBit32(count)])
    });
    let cast = |to, result, from| Instruction::new(Op::Bitcast, Some(to), result, vec![from]);
    let mut functions = std::mem::take(&mut module.functions);
    for function in &mut functions {
        let mut on_leaving: HashMap<_, Vec<_>> = HashMap::new();
        for block in &mut function.blocks {
            let phis = block.instructions.iter().take_while(|it| it.class.opcode == Op::Phi).count();
            let mut on_entering = Vec::new();
            for phi in block.instructions[..phis].iter_mut().filter(|it| it.result_type == Some(halves)) {
                for source in phi.operands.chunks_mut(2) {
                    let id = new_id(module);
                    let value = std::mem::replace(&mut source[0], Operand::IdRef(id));
                    on_leaving.entry(source[1].id_ref_any()).or_default().push(cast(words, Some(id), value));
                }
                let id = new_id(module);
                on_entering.push(cast(halves, phi.result_id.replace(id), Operand::IdRef(id)));
                phi.result_type = Some(words);
            }
            block.instructions.splice(phis..phis, on_entering);
        }
        for block in &mut function.blocks {
            let merges = |it: &Instruction| matches!(it.class.opcode, Op::LoopMerge | Op::SelectionMerge);
            let end = block.instructions.iter().position(merges).unwrap_or(block.instructions.len() - 1);
            let casts = on_leaving.remove(&block.label_id()).unwrap_or_default();
            block.instructions.splice(end..end, casts);
        }
    }
    module.functions = functions;
}
