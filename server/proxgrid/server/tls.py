"""The server's certificate: its own, made on first use, or one that the site brings."""

import datetime
from dataclasses import dataclass
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import Encoding
from cryptography.x509.oid import NameOID

from proxgrid.app.errors import ProxgridError
from proxgrid.project.state import locked, replacing
from proxgrid.v1.grid_pb2 import Invitation

AUTHORITY = "proxgrid"
"""The one name in our own certificates. Nodes expect it at whatever address they dial."""


@dataclass(frozen=True)
class Identity:
    key: bytes
    chain: bytes
    """In PEM, from the server's certificate to the one that nodes trust."""

    def invitation(self, address: str, token: bytes) -> Invitation:
        certificates = x509.load_pem_x509_certificates(self.chain)
        root = certificates[-1].public_bytes(Encoding.DER)
        return Invitation(
            address=address, authority=_name(certificates[0]), roots=[root], token=token
        )


def own_identity(state: Path) -> Identity:
    path = state / "tls.pem"
    with locked(state / "tls.lock", wait=10, busy=f"{path} is locked"):
        if not path.exists():
            identity = new_identity()
            with replacing(path, secret=True) as draft:
                draft.write_bytes(identity.key + identity.chain)
    return read_identity(path, path)


def new_identity() -> Identity:
    """A CA signs one certificate, and its key is thrown away."""
    ca_key, key = (ec.generate_private_key(ec.SECP256R1()) for _ in range(2))

    def sign(name: str, owner: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        certificate = x509.CertificateBuilder(
            issuer_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "proxgrid CA")]),
            subject_name=x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, name)]),
            public_key=owner.public_key(),
            serial_number=x509.random_serial_number(),
            # No clock is too wrong, not even that of a device which boots in 1970.
            not_valid_before=datetime.datetime(1970, 1, 1),
            not_valid_after=datetime.datetime(9999, 12, 31),
        ).add_extension(extension, critical=owner is ca_key)
        return certificate.sign(ca_key, hashes.SHA256()).public_bytes(Encoding.PEM)

    leaf = sign(AUTHORITY, key, x509.SubjectAlternativeName([x509.DNSName(AUTHORITY)]))
    ca = sign("proxgrid CA", ca_key, x509.BasicConstraints(ca=True, path_length=0))
    return Identity(_pem(key), leaf + ca)


def read_identity(certificate: Path, key: Path) -> Identity:
    try:
        chain = x509.load_pem_x509_certificates(certificate.read_bytes())
        private = serialization.load_pem_private_key(key.read_bytes(), password=None)
        _name(chain[0])
    except (OSError, ValueError, TypeError) as error:
        raise ProxgridError(
            f"cannot use the certificate {certificate} and the key {key}, which must be PEM with "
            f"no password: {error}"
        ) from None
    if private.public_key() != chain[0].public_key():
        raise ProxgridError(f"{key} is not the key of the first certificate in {certificate}")
    if not (
        isinstance(private, rsa.RSAPrivateKey)
        or (isinstance(private, ec.EllipticCurvePrivateKey) and private.curve.name == "secp256r1")
    ):
        raise ProxgridError(f"{key} must be an RSA or P-256 key")
    if chain[0].not_valid_after_utc < datetime.datetime.now(datetime.UTC):
        raise ProxgridError(f"{certificate} expired on {chain[0].not_valid_after_utc:%Y-%m-%d}")
    if chain[-1].issuer != chain[-1].subject:
        raise ProxgridError(
            f"{certificate} must end with its root certificate, which the nodes are to trust: "
            f"append the one that issued {chain[-1].subject.rfc4514_string()}"
        )
    return Identity(_pem(private), b"".join(x.public_bytes(Encoding.PEM) for x in chain))


def _name(certificate: x509.Certificate) -> str:
    for extension in certificate.extensions:
        if isinstance(extension.value, x509.SubjectAlternativeName):
            for name in extension.value.get_values_for_type(x509.DNSName):
                return name.replace("*", AUTHORITY)
    raise ValueError("the certificate has no DNS name among its subject alternative names")


def _pem(key: ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey) -> bytes:
    return key.private_bytes(
        Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
