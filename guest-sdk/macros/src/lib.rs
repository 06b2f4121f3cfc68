//! The attribute of `outbox-sdk`.

use proc_macro::TokenStream;
use quote::quote;
use syn::parse::Nothing;
use syn::{ItemFn, parse_macro_input};

/// Makes a function the crate's module. It stays an ordinary function, which a unit test can call.
///
/// It takes an `Event`, and may take a second argument: a reference to any type that can be deserialized from the
/// module's config. It returns an `Event`, an `Option<Event>` or a `Vec<Event>`, or a `Result` of one of those.
#[proc_macro_attribute]
pub fn module(arguments: TokenStream, item: TokenStream) -> TokenStream {
    parse_macro_input!(arguments as Nothing);
    let function = parse_macro_input!(item as ItemFn);
    let name = &function.sig.ident;
    let install = match function.sig.inputs.len() {
        1 => quote!(::outbox_sdk::glue::install(#name)),
        2 => quote!(::outbox_sdk::glue::install_with_config(#name, &outbox_config)),
        _ => {
            let message = "a module takes an `Event`, or an `Event` and a reference to its config";
            return syn::Error::new_spanned(&function.sig, message).to_compile_error().into();
        }
    };
    quote! {
        #function

        #[allow(dead_code, unused_variables)]
        const _: () = {
            use ::outbox_sdk::glue::wit as outbox_wit;
            use ::std::{result::Result, string::String, vec::Vec};

            struct OutboxModule;

            impl outbox_wit::Guest for OutboxModule {
                fn configure(outbox_config: String) -> Result<(), String> {
                    #install
                }

                fn transform(event: outbox_wit::Event) -> Result<Vec<outbox_wit::Output>, String> {
                    ::outbox_sdk::glue::transform(event)
                }
            }

            #[cfg(target_arch = "wasm32")]
            ::outbox_sdk::glue::bindings::export!(OutboxModule with_types_in ::outbox_sdk::glue::bindings);
        };
    }
    .into()
}
