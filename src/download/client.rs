//! The HTTP client, set up by the environment variables that curl and pip follow.

use std::path::Path;
use std::time::Duration;

use ureq::http::Uri;
use ureq::tls::{PemItem, RootCerts, TlsConfig};
use ureq::{Agent, Proxy, ProxyProtocol};

use super::variable;
use crate::error::{Error, Result};

/// A connection that is silent for this long is taken to be dead.
const PATIENCE: Duration = Duration::from_secs(30);

pub fn agent(address: &str) -> Result<Agent> {
    let uri = address.parse::<Uri>().ok();
    let Some(scheme @ ("http" | "https")) = uri.as_ref().and_then(Uri::scheme_str) else {
        let cure = "give --mirror or YOLOTRAIN_MIRROR one that starts with http:// or https://";
        return Err(Error::input(format!("{}: not a web address; {cure}", without_password(address))));
    };
    #[allow(deprecated, reason = "it lacks post-quantum key exchange, which public downloads do not need")]
    let tls = TlsConfig::builder().unversioned_rustls_crypto_provider(rustls::crypto::ring::default_provider().into());
    let config = Agent::config_builder()
        .proxy(proxy(scheme, &variable)?)
        .tls_config(tls.root_certs(roots()?).build())
        .user_agent(concat!("yolotrain/", env!("CARGO_PKG_VERSION")))
        // Ranges count the bytes as they are sent.
        .accept_encoding("identity")
        .http_status_as_error(false)
        .timeout_resolve(Some(PATIENCE))
        .timeout_connect(Some(PATIENCE))
        .timeout_per_read(Some(PATIENCE));
    Ok(config.build().new_agent())
}

/// `ureq` would take `ALL_PROXY` first whatever the scheme, and go direct in silence if it cannot use the value.
fn proxy(scheme: &str, variable: &dyn Fn(&str) -> Option<String>) -> Result<Option<Proxy>> {
    let either_case =
        |name: &str| [name.to_owned(), name.to_uppercase()].into_iter().find_map(|name| Some((variable(&name)?, name)));
    let Some((value, name)) = either_case(&format!("{scheme}_proxy")).or_else(|| either_case("all_proxy")) else {
        return Ok(None);
    };
    let unusable = || {
        let cure = format!("set {scheme}_proxy to one such as http://proxy:8080");
        Error::input(format!("{name}={}: not an HTTP or HTTPS proxy; {cure}", without_password(&value)))
    };
    let given = Proxy::new(&value).map_err(|_| unusable())?;
    if !matches!(given.protocol(), ProxyProtocol::Http | ProxyProtocol::Https) {
        return Err(unusable());
    }
    let mut proxy = Proxy::builder(given.protocol()).host(given.host()).port(given.port());
    if let Some(username) = given.username() {
        proxy = proxy.username(username).password(given.password().unwrap_or_default());
    }
    let exempt = either_case("no_proxy").map(|(hosts, _)| hosts).unwrap_or_default();
    for host in exempt.split(',').map(str::trim).filter(|host| !host.is_empty()) {
        // A domain stands for its subdomains too.
        proxy = proxy.no_proxy(host).no_proxy(&format!(".{host}"));
    }
    proxy.build().map(Some).map_err(|_| unusable())
}

/// `SSL_CERT_FILE` replaces the built-in authorities, which a company's proxy or mirror is seldom signed by.
fn roots() -> Result<RootCerts> {
    let Some(path) = variable("SSL_CERT_FILE") else { return Ok(RootCerts::WebPki) };
    let pem = std::fs::read(&path).map_err(|cause| Error::reading(Path::new(&path), cause))?;
    let certificate = |item| if let Ok(PemItem::Certificate(certificate)) = item { Some(certificate) } else { None };
    let certificates: Vec<_> = ureq::tls::parse_pem(&pem).filter_map(certificate).collect();
    if certificates.is_empty() {
        return Err(Error::input(format!(
            "{path}: no certificate in it; set SSL_CERT_FILE to a PEM file, or unset it"
        )));
    }
    Ok(RootCerts::new_with_certs(&certificates))
}

/// An address as messages and the log show it.
pub fn without_password(address: &str) -> String {
    let start = address.find("://").map_or(0, |at| at + 3);
    let authority = address[start..].split('/').next().unwrap_or_default();
    authority.rfind('@').map_or(address.to_owned(), |at| format!("{}***{}", &address[..start], &address[start + at..]))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(scheme: &str, variables: &[(&str, &str)]) -> Result<Option<Proxy>> {
        proxy(scheme, &|name| variables.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned()))
    }

    #[test]
    fn the_proxy_of_the_scheme_comes_before_the_general_one() {
        let variables = [("ALL_PROXY", "general:1"), ("HTTPS_PROXY", "http://me:p%40ss@secure:2")];
        let [plain, secure] = ["http", "https"].map(|scheme| chosen(scheme, &variables).unwrap().unwrap());
        assert_eq!((plain.host(), plain.port()), ("general", 1));
        assert_eq!((secure.host(), secure.port(), secure.password()), ("secure", 2, Some("p@ss")));
        assert!(chosen("http", &variables[1..]).unwrap().is_none());
    }

    #[test]
    fn no_proxy_exempts_a_domain_with_its_subdomains() {
        let proxy = chosen("http", &[("http_proxy", "proxy:1"), ("NO_PROXY", "localhost, lab.test")]).unwrap().unwrap();
        let exempt = |host| proxy.is_no_proxy(&format!("http://{host}/a").parse().unwrap());
        assert_eq!(["lab.test", "files.lab.test", "slab.test"].map(exempt), [true, true, false]);
    }

    #[test]
    fn a_proxy_that_cannot_be_used_is_an_error_without_its_password() {
        let error = chosen("https", &[("all_proxy", "socks5://me:secret@proxy:1")]).unwrap_err().to_string();
        assert!(error.starts_with("all_proxy=socks5://***@proxy:1: not an HTTP"), "{error}");
    }
}
