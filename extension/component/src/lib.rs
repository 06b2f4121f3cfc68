//! Checks that bytes are a module for the outbox's WIT world, without running them. The extension does so at upload,
//! and the relay again before it compiles them.

use std::borrow::Cow;

use anyhow::{Context, Result, bail, ensure};
use wasmparser::component_types::{ComponentAnyTypeId, ComponentEntityType, ComponentTypeId, SubtypeCx};
use wasmparser::types::Types;
use wasmparser::{Parser, Payload, Validator};

const WIT: &str = include_str!("../../../guest-sdk/wit/module.wit");
const WORLD: &str = "module";

/// The WASI 0.2 packages that the relay links, with nothing behind them.
const WASI_PACKAGES: [&str; 6] = ["cli", "clocks", "filesystem", "io", "random", "sockets"];

/// Far more than any toolchain nests components, or the types in one.
const MAX_NESTING: usize = 128;

const INVALID: &str = "it is not valid WebAssembly";

/// Returns the bytes as a component of the world. A core module with wit-bindgen's metadata is wrapped into one.
pub fn to_component(wasm: &[u8]) -> Result<Cow<'_, [u8]>> {
    ensure!(wasm.starts_with(b"\0asm"), "it does not begin with WebAssembly's magic number");
    check_nesting(wasm, true)?;
    let component = if Parser::is_component(wasm) { Cow::Borrowed(wasm) } else { Cow::Owned(wrap(wasm)?) };
    check_world(&component)?;
    Ok(component)
}

/// wasmparser reads nested types by recursion with no bound, and an overflowing stack would crash the server.
fn check_nesting(wasm: &[u8], with_metadata: bool) -> Result<()> {
    let mut depth = 0;
    for payload in Parser::new(0).parse_all(wasm) {
        let mut types = 0;
        match payload.context(INVALID)? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            // Each level declares a type (1) that is a component (0x41) or an instance (0x42), so it has such a pair.
            Payload::ComponentTypeSection(section) => {
                types = wasm[section.range()].windows(2).filter(|pair| matches!(pair, [1, 0x41 | 0x42])).count();
            }
            Payload::CustomSection(section) if with_metadata && section.name().starts_with("component-type") => {
                check_nesting(section.data(), false)?;
            }
            _ => {}
        }
        ensure!(depth.max(types) <= MAX_NESTING, "it nests more than {MAX_NESTING} components or types");
    }
    Ok(())
}

fn wrap(module: &[u8]) -> Result<Vec<u8>> {
    Validator::new().validate_all(module).context(INVALID)?;
    let (stripped, _) = wit_component::metadata::decode(module).context("its WIT metadata cannot be read")?;
    ensure!(stripped.is_some(), "it is a core module with no WIT metadata, so it was not built with the outbox SDK");
    let mut encoder = wit_component::ComponentEncoder::default().module(module)?;
    encoder.encode().context("it cannot be made into a component")
}

fn check_world(component: &[u8]) -> Result<()> {
    // Types can be compared only when one validator has seen both.
    let mut validator = Validator::new();
    let (ours, world) = world_type(&mut validator)?;
    validator.reset();
    let theirs = validator.validate_all(component).context(INVALID)?;
    let (ours, theirs) = (ours.as_ref(), theirs.as_ref());
    let world = &ours[world];

    for (name, wanted) in &world.exports {
        let found = theirs.component_item_for_export(name).with_context(|| format!("it does not export {name}"))?;
        SubtypeCx::new_with_refs(theirs, ours)
            .component_entity_type(&found.ty, &wanted.ty, 0)
            .map_err(|error| anyhow::anyhow!("its export {name} has another type: {}", error.message()))?;
    }
    for name in imports(component)?.into_iter().filter(|name| !is_granted_wasi(name)) {
        let (Some(offered), Some(wanted)) = (world.imports.get(name), theirs.component_item_for_import(name)) else {
            bail!("it imports {name}, which the relay does not provide");
        };
        SubtypeCx::new_with_refs(ours, theirs)
            .component_entity_type(&offered.ty, &wanted.ty, 0)
            .map_err(|error| anyhow::anyhow!("its import {name} has another type: {}", error.message()))?;
    }
    Ok(())
}

/// An encoded WIT package exports each world as a component type whose one export is the world itself.
fn world_type(validator: &mut Validator) -> Result<(Types, ComponentTypeId)> {
    let mut resolve = wit_parser::Resolve::default();
    let package = resolve.push_str("module.wit", WIT)?;
    let types = validator.validate_all(&wit_component::encode(&resolve, package)?)?;
    if let Some(export) = types.as_ref().component_item_for_export(WORLD)
        && let ComponentEntityType::Type { referenced: ComponentAnyTypeId::Component(wrapper), .. } = export.ty
        && let Some(ComponentEntityType::Component(world)) = types[wrapper].exports.values().next().map(|item| item.ty)
    {
        return Ok((types, world));
    }
    bail!("the built-in WIT has no world named {WORLD}")
}

/// The outermost component's imports.
fn imports(component: &[u8]) -> Result<Vec<&str>> {
    let mut names = Vec::new();
    let mut depth = 0;
    for payload in Parser::new(0).parse_all(component) {
        match payload? {
            Payload::Version { .. } => depth += 1,
            Payload::End(_) => depth -= 1,
            Payload::ComponentImportSection(section) if depth == 1 => {
                for import in section {
                    names.push(import?.name.name);
                }
            }
            _ => {}
        }
    }
    Ok(names)
}

fn is_granted_wasi(import: &str) -> bool {
    import
        .strip_prefix("wasi:")
        .and_then(|rest| rest.split_once('/'))
        .is_some_and(|(package, interface)| WASI_PACKAGES.contains(&package) && interface.contains("@0.2."))
}

#[cfg(test)]
mod tests {
    use super::*;

    const COMPONENT: &[u8] = b"\0asm\x0d\0\x01\0";

    fn section(id: u8, content: &[u8]) -> Vec<u8> {
        let padded_length = [0, 7, 14, 21].map(|shift| (content.len() >> shift) as u8 | 0x80);
        [&[id], &padded_length[..], &[0], content].concat()
    }

    #[test]
    fn no_depth_of_nesting_overflows_the_stack() {
        for (depth, refused_for_it) in [(MAX_NESTING - 1, false), (100_000, true)] {
            let types = [&[1], &b"\x41\x01\x01".repeat(depth)[..], &[0x41, 0]].concat();
            let in_types = [COMPONENT, &section(7, &types)].concat();
            let metadata = section(0, &[b"\x0ecomponent-type", &in_types[..]].concat());
            let in_metadata = [b"\0asm\x01\0\0\0", &metadata[..]].concat();
            let in_components =
                (0..depth.min(1000)).fold(COMPONENT.to_vec(), |inner, _| [COMPONENT, &section(4, &inner)].concat());
            for wasm in [in_types, in_metadata, in_components] {
                let error = to_component(&wasm).unwrap_err().to_string();
                assert_eq!(error.contains("it nests more than"), refused_for_it, "{error}");
            }
        }
    }
}
